// Correlation on the CPU. Vectors lie along x. Both directions are one register tile: three rows of
// the result by three or four patch indices (forward) or channels (backward), so that each load
// from the other input feeds three multiply-adds.

#include "kernels/correlation/cpu/kernels.h"

#include <algorithm>
#include <cmath>

#include "kernels/common/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/correlation/cpu/kernels.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h, which includes this file again for each instruction set.
#include "hwy/highway.h"
#include "kernels/common/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::internal::correlation::HWY_NAMESPACE {
namespace {

using namespace internal::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

constexpr int kColumns = 4;
// Channels whose vectors stay in the L1 cache while a patch row goes by.
constexpr int kChannelBlock = 64;

// Distances between the vectors of a tile, in elements.
struct TileSteps {
  int64_t sum_row, sum_column, left_row, left_depth, right_column, right_depth;
};

template <typename A, int kRows, int kCount>
HWY_INLINE void Tile(A* sums, const A* left, const A* right, const TileSteps& steps, int depth,
                     bool add) {
  const TileSteps s = steps;
  Vec<A> tile[kRows][kCount];
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kCount; ++i) tile[i / kCount][i % kCount] = Splat<A>(0);
  MultiplyTile<A>(
      tile, depth,
      [&](int r, int64_t k) HWY_ATTR { return LoadWide(left + r * s.left_row + k * s.left_depth); },
      [&](int j, int64_t k)
          HWY_ATTR { return LoadWide(right + j * s.right_column + k * s.right_depth); });
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kCount; ++i) {
    // Each block is summed from zero, which keeps a long sum's rounding from adding up.
    A* sum = sums + i / kCount * s.sum_row + i % kCount * s.sum_column;
    const Vec<A> block = tile[i / kCount][i % kCount];
    StoreRounded(add ? hn::Add(LoadWide(sum), block) : block, sum);
  }
}

// Covers `columns` with tiles of four and three, which are wide enough to hide an FMA's latency.
template <typename A, int kRows>
HWY_NOINLINE void Tiles(A* sums, const A* left, const A* right, const TileSteps& steps, int columns,
                        int depth, bool add) {
  while (columns > 0) {
    const int count = columns <= kColumns ? columns : columns % 4 == 0 ? 4 : 3;
    if (count == 4) Tile<A, kRows, 4>(sums, left, right, steps, depth, add);
    if (count == 3) Tile<A, kRows, 3>(sums, left, right, steps, depth, add);
    if (count == 2) Tile<A, kRows, 2>(sums, left, right, steps, depth, add);
    if (count == 1) Tile<A, kRows, 1>(sums, left, right, steps, depth, add);
    columns -= count;
    sums += count * steps.sum_column;
    right += count * steps.right_column;
  }
}

template <typename A>
auto TilesFor(int rows) {
  return rows == 3 ? &Tiles<A, 3> : rows == 2 ? &Tiles<A, 2> : &Tiles<A, 1>;
}

struct Range {
  int size() const { return std::max(end - begin, 0); }

  int begin, end;
};

// The part of [0, count) whose values, plus `shift`, are in [0, limit).
Range Overlap(int count, int shift, int limit) {
  const int begin = std::clamp(-shift, 0, count);
  return {begin, std::clamp(limit - shift, begin, count)};
}

// The patch indices at which some lane of the vector at x looks inside the row.
template <typename A>
Range Reach(const Problem& p, int first, int x, int width) {
  return Overlap(p.x.patch, x + first + kLanes<A> - 1, width + kLanes<A> - 1);
}

// The rows of the group that see the `reach`-th row, at patch row reach - r.
Range Seeing(const Problem& p, RowGroup rows, int reach) {
  return {std::max(reach - p.y.patch + 1, 0),
          std::min({reach + 1, kTaskRows, p.y.Length(rows.phase) - rows.first})};
}

// Fills `to[0, size)` with zeros, but for `valid`, which comes from `from`.
template <typename T>
HWY_INLINE void PadRow(const T* from, int64_t step, Range valid, Acc<T>* to, int64_t size) {
  for (int64_t i = 0; i < valid.begin; i += kLanes<Acc<T>>) StoreRounded(Splat<Acc<T>>(0), to + i);
  for (int64_t i = valid.end / kLanes<Acc<T>> * kLanes<Acc<T>>; i < size; i += kLanes<Acc<T>>)
    StoreRounded(Splat<Acc<T>>(0), to + i);
  GatherWide(from + valid.begin * step, step, valid.size(), to + valid.begin);
}

template <typename T>
void Pack(const Problem& p, const Image& from, const Packed& to, int image, int y, int count) {
  for (int c = 0; c < p.channels; ++c) {
    for (int row = y; row < y + count; ++row) {
      const T* pixels = from.Row<T>(image, p.groups, row) + c * from.channel;
      for (int phase = 0; phase < p.x.phases(); ++phase) {
        PadRow(pixels + phase * from.x, from.x * p.x.step, {0, p.x.Length(phase)},
               to.Row<Acc<T>>(p, image, row, phase) + c * to.pitch, to.pitch);
      }
    }
  }
}

// Writes scale x sums[valid], and zeros around them, to `width` elements that lie `step` apart.
template <typename Out>
HWY_INLINE void WriteRow(Acc<Out>* sums, Acc<Out> scale, Range valid, int width, Out* out,
                         int64_t step) {
  using A = Acc<Out>;
  const Tag<A> d;
  ForVectors<A>(width, [&](int64_t i, int n) HWY_ATTR {
    Vec<A> value = hn::Mul(LoadWide(sums + i), Splat(scale));
    if (i < valid.begin || i + n > valid.end) {
      const auto before = hn::FirstN(d, std::max<int64_t>(valid.begin - i, 0));
      value = hn::IfThenElseZero(
          hn::AndNot(before, hn::FirstN(d, std::max<int64_t>(valid.end - i, 0))), value);
    }
    step == 1 ? StoreRounded(value, out + i, n) : StoreRounded(value, sums + i);
  });
  if (step != 1) ScatterRounded(sums, width, out, step);
}

template <typename T>
void Product(const Problem& p, const Packed& first, const Packed& second, RowGroup rows, int reach,
             void* scratch) {
  using A = Acc<T>;
  const Range seeing = Seeing(p, rows, reach);
  const int y2 = rows.phase + (rows.first + p.y.first + reach) * p.y.step;
  const bool in_image = InBounds(y2, p.y.size);
  const int64_t pitch = first.pitch, row_size = p.x.patch * pitch;
  const auto y = [&](int r) { return rows.phase + (rows.first + r) * p.y.step; };
  const auto sums = [&](int r, int phase) {
    return static_cast<A*>(scratch) + (phase * kTaskRows + r) * row_size;
  };
  if (seeing.size() == 0) return;

  const TileSteps steps{row_size, pitch, int64_t{p.y.step} * p.x.phases() * p.channels * pitch,
                        pitch,    1,     pitch};
  for (int phase = 0; phase < p.x.phases() && in_image; ++phase) {
    const A *a = first.Row<A>(p, rows.image, y(seeing.begin), phase),
            *b = second.Row<A>(p, rows.image, y2, phase);
    const int width = p.x.Length(phase);
    for (int c = 0; c < p.channels; c += kChannelBlock) {
      for (int x = 0; x < width; x += kLanes<A>) {
        const Range v = Reach<A>(p, p.x.first, x, width);
        TilesFor<A>(seeing.size())(sums(seeing.begin, phase) + v.begin * pitch + x,
                                   a + c * pitch + x, b + c * pitch + x + p.x.first + v.begin,
                                   steps, v.size(), std::min(kChannelBlock, p.channels - c), c > 0);
      }
    }
  }

  const auto write = [&]<typename Out>(Out) HWY_ATTR {
    for (int r = seeing.begin; r < seeing.end; ++r) {
      for (int phase = 0; phase < p.x.phases(); ++phase) {
        Out* out = p.volume.Row<Out>(rows.image, p.groups, reach - r, y(r)) + phase * p.volume.x;
        const int width = p.x.Length(phase);
        for (int v = 0; v < p.x.patch; ++v) {
          WriteRow(sums(r, phase) + v * pitch, p.Scale<A>(),
                   Overlap(in_image ? width : 0, p.x.first + v, width), width, out + v * p.volume.v,
                   p.volume.x * p.x.step);
        }
      }
    }
  };
  p.wide_volume ? write(A{}) : write(T{});
}

template <typename T>
void Gradient(const Problem& p, const Packed& source, RowGroup rows, int first_channel,
              int channels, void* scratch) {
  using A = Acc<T>;
  const int first_y = p.second ? p.y.MirroredFirst() : p.y.first,
            first_x = p.second ? p.x.MirroredFirst() : p.x.first;
  const int64_t pitch = source.pitch, pixel_step = p.volume.x * p.x.step;
  const int count = std::min(kTaskRows, p.y.Length(rows.phase) - rows.first);
  A *const sums = static_cast<A*>(scratch), *const upstream =
                                                sums + int64_t{kTaskRows} * channels * pitch;
  const TileSteps steps{channels * pitch, pitch, p.x.patch * pitch, pitch, pitch, 1};
  const auto y = [&](int r) { return rows.phase + (rows.first + r) * p.y.step; };

  for (int phase = 0; phase < p.x.phases() && count > 0; ++phase) {
    const int width = p.x.Length(phase);
    std::fill_n(sums, count * steps.sum_row, A{0});
    for (int reach = 0; reach < p.y.patch + count - 1; ++reach) {
      const int source_y = y(first_y + reach);
      if (!InBounds(source_y, p.y.size)) continue;
      const Range seeing = Seeing(p, rows, reach);
      // The upstream gradient is indexed by the first input's pixel.
      for (int r = seeing.begin; r < seeing.end; ++r) {
        const T* row =
            p.volume.Row<T>(rows.image, p.groups, p.second ? p.y.patch - 1 - reach + r : reach - r,
                            p.second ? source_y : y(r)) +
            phase * p.volume.x;
        for (int v = 0; v < p.x.patch; ++v) {
          PadRow(row + (p.second ? (p.x.patch - 1 - v) * p.volume.v + (first_x + v) * pixel_step
                                 : v * p.volume.v),
                 pixel_step, Overlap(width, first_x + v, width),
                 upstream + r * steps.left_row + v * pitch, width);
        }
      }
      const A* other = source.Row<A>(p, rows.image, source_y, phase) + first_channel * pitch;
      for (int c = 0; c < channels; c += kChannelBlock / 2) {
        for (int x = 0; x < width; x += kLanes<A>) {
          const Range v = Reach<A>(p, first_x, x, width);
          TilesFor<A>(seeing.size())(sums + seeing.begin * steps.sum_row + c * pitch + x,
                                     upstream + seeing.begin * steps.left_row + v.begin * pitch + x,
                                     other + c * pitch + x + first_x + v.begin, steps,
                                     std::min(kChannelBlock / 2, channels - c), v.size(), true);
        }
      }
    }

    for (int r = 0; r < count; ++r) {
      for (int c = 0; c < channels; ++c) {
        A* row = sums + r * steps.sum_row + c * pitch;
        Vec<A> total = Splat<A>(0);
        for (int x = 0; x < width; x += kLanes<A>) total = hn::Add(total, LoadWide(row + x));
        T* out = p.gradient.Row<T>(rows.image, p.groups, y(r)) +
                 (first_channel + c) * p.gradient.channel;
        if (hn::AllTrue(Tag<A>(), hn::IsFinite(total))) {
          WriteRow(row, p.Scale<A>(), {0, width}, width, out + phase * p.gradient.x,
                   p.gradient.x * p.x.step);
          continue;
        }
        for (int i = 0, x = phase; i < width; ++i, x += p.x.step) {
          out[x * p.gradient.x] = RoundTo<T>(
              std::isfinite(row[i]) ? row[i] * p.Scale<A>()
                                    : p.ExactGradient<T>(rows.image, first_channel + c, y(r), x));
        }
      }
    }
  }
}

// The box is separable: rows are added as whole vectors, and then columns.
template <typename T>
void Windows(const Problem& p, WindowPass pass, const Volume& outer, int image, int u, int v,
             int row, void* scratch) {
  using A = Acc<T>;
  A *const pixels = static_cast<A*>(scratch), *const outputs = pixels + p.x.size;
  const auto product = [&](int y) { return p.volume.Row<A>(image, 1, u, y) + v * p.volume.v; };
  const auto caller = [&](int h) { return outer.Row<T>(image, 1, u, h) + v * outer.v; };
  // Calls body(w, x) for each output and each pixel of its window.
  const auto taps = [&](auto body) HWY_ATTR {
    if (p.x.kernel > p.x.size) {
      for (int w = 0; w < p.x.outputs; ++w) p.x.ForPixelsOf(w, [&](int x) HWY_ATTR { body(w, x); });
      return;
    }
    for (int tap = 0, stride = p.x.stride; tap < p.x.kernel; ++tap) {
      const int shift = tap * p.x.dilation - p.x.padding;
      const int end = std::min(p.x.outputs, CeilDiv(std::max(p.x.size - shift, 0), stride));
      for (int w = CeilDiv(std::max(-shift, 0), stride); w < end; ++w) body(w, w * stride + shift);
    }
  };
  std::fill_n(pixels, p.x.size + p.x.outputs, A{0});
  if (pass == WindowPass::kSum) {
    p.y.ForPixelsOf(row, [&](int y) HWY_ATTR {
      std::transform(pixels, pixels + p.x.size, product(y), pixels, std::plus{});
    });
    taps([&](int w, int x) { outputs[w] += pixels[x]; });
    ScatterRounded(outputs, p.x.outputs, caller(row), outer.x);
  } else {
    p.y.ForWindowsAt(row, [&](int h) HWY_ATTR {
      const T* upstream = caller(h);
      for (int w = 0; w < p.x.outputs; ++w) outputs[w] += Widen(upstream[w * outer.x]);
    });
    taps([&](int w, int x) { pixels[x] += outputs[w]; });
    std::copy_n(pixels, p.x.size, product(row));
  }
}

}  // namespace

CpuKernels Kernels(DType dtype) {
  return WithFloat(dtype, []<typename T>(T) {
    return CpuKernels{Pack<T>, Product<T>, Gradient<T>, Windows<T>};
  });
}

}  // namespace keel::internal::correlation::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keel::internal::correlation {

HWY_EXPORT(Kernels);

CpuKernels GetCpuKernels(DType dtype) { return HWY_DYNAMIC_DISPATCH(Kernels)(dtype); }

}  // namespace keel::internal::correlation
#endif
