// Either input's f16 or bf16 gradient, in gather form on tensor cores: no atomics.
//
// A row of the gradient is a sum over the rows of the other input that its patches reach. Each term
// is a banded matrix of upstream gradients, [pixel][source pixel], times that row, [source pixel]
// [channel]. A warp sums 16 pixels of one or two rows. The block builds the band matrices in shared
// memory, whose zeros stay in place, while the previous source row is multiplied. Bound like the
// product.

#include "kernels/common/cuda/mma.cuh"
#include "kernels/common/cuda/reduce.cuh"
#include "kernels/correlation/cuda/tiles.cuh"

namespace keel::internal::correlation {
namespace {

constexpr int kWordsInFlight = 2;

template <typename T>
__device__ __forceinline__ uint32_t LoadIf(bool present, const T* from) {
  return present ? __ldg(&from->bits) : 0;
}

template <typename T, int kRows, int kChannels>
__global__ void __launch_bounds__(kMaxTiledThreads, 1)
    TensorGradient(const __grid_constant__ Problem p,
                   const __grid_constant__ TensorGradientPlan plan) {
  constexpr int kSize = Vector<T>::kSize;
  const int lane = threadIdx.x % 32, width = plan.warps_x * kWarpPixels,
            channels = plan.warps_channel * kChannels;
  uint32_t index = blockIdx.x;
  const int block_channel = TakeCoordinate(index, plan.blocks_channel) * channels;
  const int block_x = TakeCoordinate(index, plan.blocks_x) * width,
            block_row = TakeCoordinate(index, plan.blocks_y) * kRows;
  const Place place(plan.places, index);
  index = threadIdx.x / 32;
  const int warp_x = TakeCoordinate(index, plan.warps_x),
            warp_channel = static_cast<int>(index) * kChannels;
  const int x = block_x + warp_x * kWarpPixels, channel = block_channel + warp_channel;

  const Walk& walk = plan.walk;
  const SourceRows rows(p, walk, place, block_row, kRows);
  const int pitch = plan.tile.pitch;

  // A stage holds the band matrices, [row][warp_x], and then the source row.
  const int bands_size = kRows * plan.warps_x * plan.band_size;
  for (int s = 0; s < plan.stages; ++s) {
    for (int i = threadIdx.x * kSize; i < bands_size; i += blockDim.x * kSize)
      Vector<T>{}.Store(DynamicShared<T>() + s * plan.stage_size + i);
  }

  // Threads lie along pixels, and each fills whole words of its pixel's row of the band. A shift of
  // the lower half keeps those writes in different banks.
  const auto band_row = [&](int row) { return row * plan.band_pitch + row / 8 * kSize; };
  index = threadIdx.x / kWarpPixels;
  const int own_band = TakeCoordinate(index, plan.warps_x), first_word = static_cast<int>(index),
            word_step = 2 * plan.warps_channel;
  const int pixel = threadIdx.x % kWarpPixels, own = block_x + own_band * kWarpPixels + pixel;
  const int early = pixel % 2 + plan.patch.lead % 2;
  const int diagonal =
      own_band * plan.band_size + band_row(pixel) + pixel + plan.patch.lead - early;

  const int own_rows = warp_x * plan.band_size + band_row(lane % 16) + lane / 16 * kSize;
  const int own_source = bands_size + (warp_channel + lane % 8 + lane / 16 * 8) * pitch +
                         warp_x * kWarpPixels + lane / 8 % 2 * kSize;
  const int row_size = plan.warps_x * plan.band_size;
  const int64_t index_bytes = InRegister(walk.index * 2),
                word_bytes = InRegister(2 * word_step * index_bytes);

  TileLoader<T> loader(plan.tile);
  float sums[kRows][kChannels / 8][4] = {};
#pragma unroll 1
  for (int v0 = 0; v0 < p.x.patch; v0 += plan.patch.chunk) {
    const int shift = walk.first_x + v0, first_index = 2 * first_word - early;
    loader.Aim(place, plan.source, rows.begin, block_x + shift - plan.patch.lead + loader.column(),
               block_channel);
    // Indices [low, low + inside) of the chunk exist and look inside the image.
    const int low = Max(-(own + shift), 0);
    const int high = Min(Min(plan.patch.chunk, p.x.patch - v0), place.width - (own + shift));
    const int inside = InRegister(own < place.width ? Max(high - low, 0) : 0);
    const int first_at = InRegister(first_index - low), end_at = InRegister(plan.patch.chunk - low);
    const T* upstream = Upstream<T>(p, walk, place, rows.begin, block_row, own, v0 + first_index);
    int u = rows.begin - block_row - walk.first_y;
    const auto fetch = [&](int, int offset) {
      T* stage = DynamicShared<T>() + offset;
      loader.Load(stage + bands_size, channels, Min(channels, p.channels - block_channel),
                  plan.source.image.y * p.y.step);
      int counts[kRows];
      KEEL_UNROLL
      for (int r = 0; r < kRows; ++r)
        counts[r] = InBounds(u - r, p.y.patch) && block_row + r < place.height ? inside : 0;
      const T* from = upstream;
      auto* to = reinterpret_cast<uint32_t*>(stage + diagonal) + first_word;
      // All of a turn's loads come before its stores, so that they are in flight together.
#pragma unroll 1
      for (int at = first_at; at < end_at;) {
        uint32_t words[kWordsInFlight][kRows];
        KEEL_UNROLL
        for (int k = 0; k < kWordsInFlight; ++k, from = AddBytes(from, word_bytes)) {
          KEEL_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const T* pair = from + r * walk.row;
            const int i = at + 2 * word_step * k;
            words[k][r] = LoadIf(InBounds(i, counts[r]), pair) |
                          LoadIf(InBounds(i + 1, counts[r]), AddBytes(pair, index_bytes)) << 16;
          }
        }
        KEEL_UNROLL
        for (int k = 0; k < kWordsInFlight; ++k, at += 2 * word_step, to += word_step) {
          KEEL_UNROLL
          for (int r = 0; r < kRows; ++r) {
            if (at < end_at) to[r * row_size / 2] = words[k][r];
          }
        }
      }
      upstream = InRegister(upstream + walk.source_row);
      ++u;
    };

    // Only the columns of the window that lie in the image.
    const int start = x + shift - plan.patch.lead;
    const int begin = InRegister(Max(-start, 0) / kTensorDepth * kTensorDepth);
    const int end = InRegister(
        x < place.width && channel < p.channels ? Min(plan.window, place.width - start) : 0);
    Pipeline<2>(rows.count, plan.stage_size, fetch, [&](int, int stage) {
      const T *band = DynamicShared<T>() + stage + own_rows,
              *source = DynamicShared<T>() + stage + own_source;
#pragma unroll 1
      for (int k = begin; k < end; k += kTensorDepth) {
        uint32_t words[4];
        LeftFragment<T> a[kRows];
        KEEL_UNROLL
        for (int r = 0; r < kRows; ++r) LoadMatrices<false>(a[r].words, band + r * row_size + k);
        KEEL_UNROLL
        for (int j = 0; j < kChannels / 8; ++j) {
          if (kRows == 1 && channel + 8 * j >= p.channels) continue;
          if (j % 2 == 0) LoadMatrices<false>(words, source + 8 * j * pitch + k);
          const RightFragment<T> b{{words[j % 2 * 2], words[j % 2 * 2 + 1]}};
          KEEL_UNROLL
          for (int r = 0; r < kRows; ++r) Accumulate(sums[r][j], a[r], b);
        }
      }
    });
  }

  // Element n of a lane is sum n % 4 of channel tile n / 4 % (kChannels / 8).
  constexpr int kPerRow = kChannels / 2;
  const int row_left = place.height - block_row, column = x + lane / 4, c0 = channel + lane % 4 * 2;
  const int64_t row_stride = p.gradient.y * p.y.step, half_stride = 8 * p.gradient.x * p.x.step,
                channel_stride = p.gradient.channel;
  T* const out =
      place.Row<T>(p.gradient, block_row) + c0 * channel_stride + place.X(column) * p.gradient.x;
  const auto visit = [&](int n, auto value) {
    const int r = n / kPerRow, half = n % 4 / 2, c = n % kPerRow / 4 * 8 + n % 2;
    if (r < row_left && column + 8 * half < place.width && c0 + c < p.channels) {
      out[r * row_stride + half * half_stride + c * channel_stride] = RoundTo<T>(value(r, half, c));
    }
  };
  float all = 0;
  KEEL_UNROLL
  for (int n = 0; n < kRows * kPerRow; ++n) {
    const float sum = sums[n / kPerRow][n % kPerRow / 4][n % 4];
    all += sum;
    visit(n, [&](int, int, int) { return sum * p.scale_f32; });
  }
  if (isfinite(all)) return;
  uint32_t redo = 0;
  KEEL_UNROLL
  for (int n = 0; n < kRows * kPerRow; ++n)
    redo |= uint32_t{!isfinite(sums[n / kPerRow][n % kPerRow / 4][n % 4])} << n;
  for (; redo != 0; redo &= redo - 1) {
    visit(__ffs(redo) - 1, [&](int r, int half, int c) {
      return p.ExactGradient<T>(place.image, c0 + c, place.Y(block_row + r),
                                place.X(column + 8 * half));
    });
  }
}

}  // namespace

TensorGradientKernel GetTensorGradientKernel(DType dtype, TensorGradientShape shape) {
  return WithFloat(dtype, [=]<typename T>(T) -> TensorGradientKernel {
    if constexpr (sizeof(T) != 2) {
      return nullptr;
    } else {
      if (shape.rows == 1) return TensorGradient<T, kOneRowTiles.rows, kOneRowTiles.channels>;
      return TensorGradient<T, kTallTiles.rows, kTallTiles.channels>;
    }
  });
}

}  // namespace keel::internal::correlation
