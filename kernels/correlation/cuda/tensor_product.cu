// The f16 and bf16 product, as a banded matrix multiplication on tensor cores.
//
// A warp multiplies 16 pixels of one or two rows of the first input by the pixels that their
// patches reach in one row of the second, with channels as the depth. The warps of a block share
// those rows through a three-stage pipeline. Each warp then turns the diagonals of its result into
// rows of the volume, through shared memory. With many channels it is bound by the L2 cache and the
// tensor cores; with few, by writing the volume.

#include "kernels/common/cuda/mma.cuh"
#include "kernels/common/cuda/reduce.cuh"
#include "kernels/correlation/cuda/tiles.cuh"

namespace keel::internal::correlation {
namespace {

// A stage is [channel][pixel]. This loads 16 channels of 16 pixels, for the lane's `row` of them.
template <typename T>
__device__ __forceinline__ LeftFragment<T> LoadPixels(const T* row) {
  LeftFragment<T> a;
  LoadMatrices<true>(a.words, row);
  return a;
}

// One warp's part of the volume: patch indices [v, v + count) of 16 pixels from x.
struct Strip {
  int u, v, count, row, x;
  bool in_image;  // Whether the row that it looks at exists.
};

// Each lane writes kWidth neighbouring pixels at a time from `band`, which is [count][kBandPitch].
template <typename Out, int kWidth>
__device__ __forceinline__ void WriteStrip(const Problem& p, const Place& place, const Strip& strip,
                                           const float* band, int lane) {
  // Either way the lanes of one access cover all banks.
  const int pixel = kWidth == 4 ? lane / 8 * 4 : lane % 16, x = strip.x + pixel;
  if (x >= place.width) return;
  Out* out = place.Row<Out>(p.volume, strip.row) + strip.u * p.volume.u + place.X(x) * p.volume.x;
  const int first = kWidth == 4 ? lane % 8 : lane / 16 * 4,
            width = strip.in_image ? place.width : 0;
  const int column = x + p.x.first + strip.v;
  const int64_t stride = p.volume.v;
  out += strip.v * stride;
#pragma unroll 1
  for (int base = first; base < strip.count; base += 8) {
    Out* to = out + base * stride;
    KEEL_UNROLL
    for (int j = 0; j < 4 / kWidth; ++j, to += stride) {
      if (base + j >= strip.count) break;
      struct alignas(kWidth * sizeof(float)) Sums {
        float at[kWidth];
      } sums = *reinterpret_cast<const Sums*>(band + (base + j) * kBandPitch + pixel);
      struct alignas(kWidth * sizeof(Out)) Results {
        Out at[kWidth];
      } results;
      KEEL_UNROLL
      for (int k = 0; k < kWidth; ++k) {
        const float value = InBounds(column + base + j + k, width) ? sums.at[k] * p.scale_f32 : 0;
        results.at[k] = RoundTo<Out>(value);
      }
      *reinterpret_cast<Results*>(to) = results;
    }
  }
}

template <typename T, int kRows, int kTiles>
__global__ void __launch_bounds__(kMaxTiledThreads, 1)
    TensorProduct(const __grid_constant__ Problem p,
                  const __grid_constant__ TensorProductPlan plan) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, pitch = plan.tile.pitch;
  uint32_t index = blockIdx.x;
  const int first_rows = plan.warps_first * kRows, first_width = plan.first_width;
  const int second_skip = TakeCoordinate(index, plan.blocks_second) * plan.warps_second;
  const int v0 = TakeCoordinate(index, plan.blocks_chunk) * plan.patch.chunk,
            count = Min(plan.patch.chunk, p.x.patch - v0);
  const int block_x = TakeCoordinate(index, plan.blocks_x) * first_width;
  const int block_row = TakeCoordinate(index, plan.blocks_first) * first_rows;
  const Place place(plan.places, index);
  const int second_row = block_row + p.y.first + second_skip,
            shift = p.x.first + v0 - plan.patch.lead;

  index = warp;
  const int warp_x = TakeCoordinate(index, plan.warps_x) * kWarpPixels,
            warp_second = TakeCoordinate(index, plan.warps_second);
  const int warp_first = static_cast<int>(index) * kRows, x = block_x + warp_x;
  const bool in_image = InBounds(second_row + warp_second, place.height);
  const auto patch_row = [&](int r) { return second_skip + warp_second - warp_first - r; };
  const auto wanted = [&](int r) {
    return InBounds(patch_row(r), p.y.patch) && block_row + warp_first + r < place.height &&
           x < place.width;
  };
  uint32_t row_mask = 0, tile_mask = 0;
  KEEL_UNROLL
  for (int r = 0; r < kRows; ++r) row_mask |= (in_image && wanted(r)) << r;
  KEEL_UNROLL
  for (int j = 0; j < kTiles; ++j) {
    tile_mask |= (8 * j < kWarpPixels - 1 + plan.patch.lead + count &&
                  InBounds(x + shift + 8 * j + 7, place.width + 7))
                 << j;
  }

  float sums[kRows][kTiles][4] = {};
  if (InBounds(second_row + plan.warps_second - 1, place.height + plan.warps_second - 1)) {
    const int second_start = first_rows * first_width;
    TileLoader<T> loader(plan.tile);
    if (uint32_t row = loader.column(); loader.column() < second_start) {
      const int offset = TakeCoordinate(row, plan.first_width);
      loader.Aim(place, plan.first, block_row + row, block_x + offset);
    } else {
      row -= second_start;
      const int offset = TakeCoordinate(row, plan.second_width);
      loader.Aim(place, plan.second, second_row + row,
                 InBounds<int>(row, plan.warps_second) ? block_x + shift + offset : kOutside);
    }
    const int own = (lane % 8 + lane / 16 * 8) * pitch + lane / 8 % 2 * 8 + warp_x;
    const int first = own + warp_first * first_width,
              second = own + second_start + warp_second * plan.second_width;
    StreamChannels(loader, p.channels, plan.depth, plan.steps, [&](const T* stage) {
      if (row_mask == 0) return;
#pragma unroll 1
      for (int k = 0; k < plan.depth; k += kTensorDepth, stage += kTensorDepth * pitch) {
        LeftFragment<T> a[kRows];
        KEEL_UNROLL
        for (int r = 0; r < kRows; ++r) a[r] = LoadPixels(stage + first + r * first_width);
        KEEL_UNROLL
        for (int j = 0; j < kTiles; j += 2) {
          if ((tile_mask >> j & 3) == 0) continue;
          // Two tiles of 8 pixels have the words of one tile of 16, in another order.
          const LeftFragment<T> both = LoadPixels(stage + second + 8 * j);
          // A row that is not wanted is computed all the same: a branch would cost more.
          KEEL_UNROLL
          for (int n = 0; n < 2 * kRows; ++n) {
            const RightFragment<T> b{{both.words[n % 2], both.words[n % 2 + 2]}};
            Accumulate(sums[n / 2][j + n % 2], a[n / 2], b);
          }
        }
      }
    });
    __syncthreads();
  }

  // Every diagonal is stored, wanted or not, which takes no test and no arithmetic for each.
  float* diagonals =
      DynamicShared<float>() + (warp * DiagonalsOf(kTiles) + kWarpPixels - 1) * kBandPitch;
  float* mine = diagonals + (lane % 4 * 2 - lane / 4) * kBandPitch + lane / 4;
  const float* band = diagonals + plan.patch.lead * kBandPitch;
  KEEL_UNROLL
  for (int r = 0; r < kRows; ++r) {
    if (!wanted(r)) continue;
    KEEL_UNROLL
    for (int j = 0; j < kTiles; ++j) {
      KEEL_UNROLL
      for (int e = 0; e < 4; ++e)
        mine[(8 * j + e % 2 - e / 2 * 8) * kBandPitch + e / 2 * 8] = sums[r][j][e];
    }
    __syncwarp();
    const Strip strip{patch_row(r), v0, count, block_row + warp_first + r, x, in_image};
    const auto write = [&]<typename Out>(Out) {
      plan.whole_quads ? WriteStrip<Out, 4>(p, place, strip, band, lane)
                       : WriteStrip<Out, 1>(p, place, strip, band, lane);
    };
    p.wide_volume ? write(float{}) : write(T{});
    __syncwarp();
  }
}

}  // namespace

TensorProductKernel GetTensorProductKernel(DType dtype, TensorProductShape shape) {
  return WithFloat(dtype, [=]<typename T>(T) -> TensorProductKernel {
    if constexpr (sizeof(T) != 2) {
      return nullptr;
    } else {
      if (shape.tiles == kSmallPatch.tiles)
        return TensorProduct<T, kSmallPatch.rows, kSmallPatch.tiles>;
      if (shape.tiles == kLargePatch.tiles)
        return TensorProduct<T, kLargePatch.rows, kLargePatch.tiles>;
      return TensorProduct<T, kOneRowPatch.rows, kOneRowPatch.tiles>;
    }
  });
}

}  // namespace keel::internal::correlation
