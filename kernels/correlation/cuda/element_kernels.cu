// Kernels with a thread per element, along x: packing, box sums, and the untuned product and
// gradient for f64, and for 16 bits on sm_75. Bound by memory.

#include "kernels/common/cuda/reduce.cuh"
#include "kernels/common/cuda/vector.cuh"
#include "kernels/correlation/cuda/kernels.h"

namespace keel::internal::correlation {
namespace {

// Takes the fastest coordinate off a flat index.
__device__ __forceinline__ int TakeCoordinate(uint64_t& index, int extent) {
  const uint64_t rest = index / extent, coordinate = index - rest * extent;
  index = rest;
  return static_cast<int>(coordinate);
}

// A thread gathers one 32-byte sector of one phase. Threads go along whichever axis the input is
// contiguous in. Bits is an integer of the element's size.
template <typename Bits>
__global__ void __launch_bounds__(kElementThreads)
    PackPhases(const __grid_constant__ Problem p, const __grid_constant__ PackPlan plan) {
  constexpr int kCount = 32 / sizeof(Bits);
  const int which = GlobalThread() >= plan.sectors;
  const Image &from = plan.from[which], &to = plan.to[which].image;
  uint64_t index = GlobalThread() - which * plan.sectors;
  if (index >= plan.sectors || from.data == nullptr) return;
  const bool channels_last = from.channel == 1;
  int c = channels_last ? TakeCoordinate(index, p.channels) : 0;
  const int phase = TakeCoordinate(index, p.x.phases()),
            x = TakeCoordinate(index, CeilDiv(p.x.Length(), kCount)) * kCount,
            row = TakeCoordinate(index, p.y.size);
  if (!channels_last) c = TakeCoordinate(index, p.channels);
  const int image = static_cast<int>(index), count = p.x.Length(phase) - x;
  const Bits* source = from.Row<Bits>(image, p.groups, row) + c * from.channel +
                       (phase + int64_t{x} * p.x.step) * from.x;
  uint32_t words[8] = {};
  if (sizeof(Bits) == 2 && p.x.step == 2 && from.x == 1 && Aligned(source - phase) &&
      2 * (x + kCount) <= p.x.size) {
    // FlowNetC: the lanes of both phases read the same vectors, and keep every other element.
    const uint32_t halves = phase == 0 ? 0x5410 : 0x7632;
    KEEL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint4 both = reinterpret_cast<const uint4*>(source - phase)[i];
      words[2 * i] = __byte_perm(both.x, both.y, halves);
      words[2 * i + 1] = __byte_perm(both.z, both.w, halves);
    }
  } else {
    KEEL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (i < count)
        words[i * sizeof(Bits) / 4] |= uint32_t{source[i * (from.x * p.x.step)]}
                                       << i * sizeof(Bits) % 4 * 8;
    }
  }
  auto* target = reinterpret_cast<uint4*>(to.Row<Bits>(image, p.groups, row) + c * to.channel +
                                          phase * to.x + x);
  target[0] = {words[0], words[1], words[2], words[3]};
  target[1] = {words[4], words[5], words[6], words[7]};
}

// Calls body(image, u, v, row, column) for this thread's element of a volume.
template <typename Body>
__device__ void ForElement(const Problem& p, int height, int width, Body body) {
  uint64_t index = GlobalThread();
  const int column = TakeCoordinate(index, width), row = TakeCoordinate(index, height),
            v = TakeCoordinate(index, p.x.patch), u = TakeCoordinate(index, p.y.patch);
  if (index < p.images) body(static_cast<int>(index), u, v, row, column);
}

template <typename T>
__global__ void __launch_bounds__(kElementThreads)
    ExactProducts(const __grid_constant__ Problem p) {
  ForElement(p, p.y.size, p.x.size, [&](int image, int u, int v, int row, int column) {
    const Acc<T> value = p.ExactProduct<T>(image, u, v, row, column);
    const int64_t offset = v * p.volume.v + column * p.volume.x;
    if (p.wide_volume) {
      p.volume.Row<Acc<T>>(image, p.groups, u, row)[offset] = value;
    } else {
      p.volume.Row<T>(image, p.groups, u, row)[offset] = RoundTo<T>(value);
    }
  });
}

template <typename T>
__global__ void __launch_bounds__(kElementThreads)
    ExactGradients(const __grid_constant__ Problem p) {
  uint64_t index = GlobalThread();
  const int column = TakeCoordinate(index, p.x.size), row = TakeCoordinate(index, p.y.size),
            c = TakeCoordinate(index, p.channels);
  if (index >= p.images) return;
  const int image = static_cast<int>(index);
  p.gradient.Row<T>(image, p.groups, row)[c * p.gradient.channel + column * p.gradient.x] =
      RoundTo<T>(p.ExactGradient<T>(image, c, row, column));
}

template <typename T>
__global__ void __launch_bounds__(kElementThreads)
    Windows(const __grid_constant__ Problem p, WindowPass pass,
            const __grid_constant__ Volume outer) {
  if (pass == WindowPass::kSum) {
    ForElement(p, p.y.outputs, p.x.outputs, [&](auto... at) { p.SumWindow<T>(outer, at...); });
  } else {
    ForElement(p, p.y.size, p.x.size, [&](auto... at) { p.SpreadWindows<T>(outer, at...); });
  }
}

__global__ void __launch_bounds__(kElementThreads)
    AddParts(const __grid_constant__ Problem p, const float* sums, int parts, int64_t size) {
  ForElement(p, p.y.size, p.x.size, [&](int image, int u, int v, int row, int column) {
    double sum = 0;
    for (int i = 0; i < parts; ++i) sum += sums[i * size + GlobalThread()];
    p.volume.Row<float>(image, p.groups, u, row)[v * p.volume.v + column * p.volume.x] = sum;
  });
}

}  // namespace

AddPartsKernel GetAddPartsKernel() { return AddParts; }

PackKernel GetPackKernel(DType dtype) {
  return SizeOf(dtype) == 2 ? PackPhases<uint16_t> : PackPhases<uint32_t>;
}

ElementKernel GetExactProductKernel(DType dtype) {
  return WithFloat(dtype, []<typename T>(T) -> ElementKernel {
    if constexpr (sizeof(T) != 4) return ExactProducts<T>;
    return nullptr;
  });
}

ElementKernel GetExactGradientKernel(DType dtype) {
  return WithFloat(dtype, []<typename T>(T) -> ElementKernel {
    if constexpr (sizeof(T) != 4) return ExactGradients<T>;
    return nullptr;
  });
}

WindowKernel GetWindowKernel(DType dtype) {
  return WithFloat(dtype, []<typename T>(T) -> WindowKernel { return Windows<T>; });
}

}  // namespace keel::internal::correlation
