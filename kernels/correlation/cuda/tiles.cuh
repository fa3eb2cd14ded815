// What the tiled correlation kernels share: finding a block's place, streaming image rows to shared
// memory, and quads of f32 pixels.

#ifndef KEEL_KERNELS_CORRELATION_CUDA_TILES_CUH_
#define KEEL_KERNELS_CORRELATION_CUDA_TILES_CUH_

#include "kernels/common/cuda/reduce.cuh"
#include "kernels/common/cuda/tile.cuh"
#include "kernels/common/cuda/vector.cuh"
#include "kernels/correlation/cuda/kernels.h"

namespace keel::internal::correlation {

// `number` is below 2^31.
__device__ __forceinline__ uint32_t Quotient(uint32_t number, const Divisor& divisor) {
  return (__umulhi(number, divisor.multiplier) + number) >> divisor.shift;
}

// Takes the fastest coordinate off a flat index.
__device__ __forceinline__ int TakeCoordinate(uint32_t& index, const Divisor& extent) {
  const uint32_t rest = Quotient(index, extent), coordinate = index - rest * extent;
  index = rest;
  return static_cast<int>(coordinate);
}

template <typename T>
__device__ __forceinline__ T* AddBytes(T* pointer, int64_t bytes) {
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  return reinterpret_cast<T*>(reinterpret_cast<Byte*>(pointer) + bytes);
}

// Where a block works. Rows and columns are counted within the phase.
struct Place {
  // From what is left of the block's index.
  __device__ Place(const Places& places, uint32_t index)
      : step_x(places.x.step), step_y(places.y.step) {
    phase_x = TakeCoordinate(index, places.x.phases);
    phase_y = TakeCoordinate(index, places.y.phases);
    image = static_cast<int>(index);
    group = TakeCoordinate(index, places.groups);
    batch = static_cast<int>(index);
    width = places.x.shortest + (phase_x < places.x.longer);
    height = places.y.shortest + (phase_y < places.y.longer);
  }
  __device__ int Y(int row) const { return phase_y + row * step_y; }
  __device__ int X(int column) const { return phase_x + column * step_x; }

  // Of an Image or a Volume.
  template <typename T, typename Tensor>
  __device__ T* Row(const Tensor& tensor, int row) const {
    return static_cast<T*>(tensor.data) + batch * tensor.batch + group * tensor.group +
           Y(row) * tensor.y;
  }

  int step_x, step_y, image, batch, group, phase_x, phase_y, width, height;
};

// A column for a loader that is to fill in zeros. Even an address that is not read must be aligned.
inline constexpr int kOutside = -8;

// Copies a [channels][pitch] tile. Each thread keeps one 16-byte column of it and walks down the
// channels, so its address and bounds are worked out once. Consecutive threads write consecutive
// addresses. Whatever lies outside the image is filled with zeros.
template <typename T>
class TileLoader {
  static constexpr int kSize = Vector<T>::kSize;

 public:
  __device__ explicit TileLoader(const Tile& tile)
      : tile_(tile), first_(Quotient(threadIdx.x * kSize, tile.pitch)) {}

  __device__ int pitch() const { return tile_.pitch; }
  __device__ int64_t channel_stride() const { return channel_stride_; }
  // The element of the tile's row that this thread's column starts at.
  __device__ int column() const { return threadIdx.x * kSize - first_ * pitch(); }

  __device__ void Aim(const Place& place, const Planes& planes, int row, int x, int channel = 0) {
    const Image& image = planes.image;
    inside_ = InBounds(row, place.height) && InBounds(x, place.width);
    from_ = reinterpret_cast<const char*>(place.Row<T>(image, row) + place.phase_x * image.x + x +
                                          (channel + first_) * image.channel);
    channel_stride_ = image.channel;
  }

  // Loads `count` channels, of which the first `present` exist, and moves on by `advance` elements.
  __device__ void Load(T* tile, int count, int present, int64_t advance) {
    const char* from = from_;
    from_ = InRegister(from_ + advance * sizeof(T));
    const int step = tile_.bytes_at_once, channel_bytes = pitch() * sizeof(T);
    if (static_cast<int>(threadIdx.x) * 16 >= step) return;
    const int64_t stride = InRegister(channel_stride_ * (tile_.channels_at_once * int{sizeof(T)}));
    const uint32_t start = SharedAddress(tile), end = InRegister(start + present * channel_bytes);
    uint32_t to = start + threadIdx.x * 16;
    const int bytes = inside_ ? 16 : 0;
#pragma unroll 1
    for (const int last = InRegister(end - 3 * step); static_cast<int>(to) < last;) {
      KEEL_UNROLL
      for (int i = 0; i < 4; ++i, to += step, from += stride) CopyAsync<16>(to, from, bytes);
    }
#pragma unroll 1
    for (; to < end; to += step, from += stride) CopyAsync<16>(to, from, bytes);
#pragma unroll 1
    for (; to < start + count * channel_bytes; to += step) CopyAsync<16>(to, from, 0);
  }

 private:
  const Tile& tile_;
  const int first_;
  const char* from_ = nullptr;
  int64_t channel_stride_ = 0;
  bool inside_ = false;
};

// Calls use(stage) for each `depth` channels, while the next stages are on their way.
template <typename T, typename Use>
__device__ __forceinline__ void StreamChannels(TileLoader<T>& loader, int channels, int depth,
                                               int steps, Use use) {
  Pipeline<kProductStages>(
      steps, depth * loader.pitch(),
      [&](int step, int stage) {
        loader.Load(DynamicShared<T>() + stage, depth, Min(channels - step * depth, depth),
                    depth * loader.channel_stride());
      },
      [&](int, int stage) { use(DynamicShared<T>() + stage); });
}

// The source rows [begin, begin + count) that some of `rows` rows of a gradient reach.
struct SourceRows {
  __device__ SourceRows(const Problem& p, const Walk& walk, const Place& place, int row, int rows)
      : begin(Max(row + walk.first_y, 0)),
        count(Min(row + rows - 1 + walk.first_y + p.y.patch, place.height) - begin) {}

  int begin, count;
};

// The upstream gradient that weighs `source_row` for the pixel (row, x), at patch index v.
template <typename T>
__device__ __forceinline__ const T* Upstream(const Problem& p, const Walk& walk, const Place& place,
                                             int source_row, int row, int x, int v) {
  return place.Row<T>(p.volume, 0) + walk.origin + source_row * walk.source_row + row * walk.row +
         place.X(x) * p.volume.x + v * walk.index;
}

// Four neighbouring f32 pixels.
struct alignas(16) Quad {
  __device__ static Quad Load(const float* from) { return *reinterpret_cast<const Quad*>(from); }

  float at[4];
};

// Calls term(i, k, at) where pixel k of a thread, at index i of a run, looks at pixel `at` of that
// quad of its window.
template <int kSpacing, int kCount, typename Term>
__device__ __forceinline__ void ForTerms(int quad, Term term) {
  KEEL_UNROLL
  for (int n = 0; n < 4 * 4; ++n) {
    const int at = n / 4, k = n % 4, ahead = 4 * quad + at - k;
    if (ahead >= 0 && ahead % kSpacing == 0 && ahead / kSpacing < kCount)
      term(ahead / kSpacing, k, at);
  }
}

// Calls body(write), where write(to, quad) stores it: at once if `whole`, and otherwise its first
// `count` pixels, `stride` apart.
template <typename Body>
__device__ __forceinline__ void WithQuadWriter(bool whole, int count, int64_t stride, Body body) {
  if (whole) {
    body([](float* to, const Quad& quad) { *reinterpret_cast<Quad*>(to) = quad; });
  } else {
    body([=](float* to, const Quad& quad) {
      KEEL_UNROLL
      for (int k = 0; k < 4; ++k) {
        if (k < count) to[k * stride] = quad.at[k];
      }
    });
  }
}

}  // namespace keel::internal::correlation

#endif  // KEEL_KERNELS_CORRELATION_CUDA_TILES_CUH_
