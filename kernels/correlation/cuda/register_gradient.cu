// Either input's f32 gradient, in gather form in register tiles: no atomics.
//
// A thread sums four pixels of one or two rows, for several channels. The block walks down the rows
// of the other input that its patches reach, and stages each with the upstream gradients that weigh
// it, while the previous one is multiplied. Neighbouring lanes share a source address or a weight
// address, as in the product, and warps lie along the channels. Bound like the product.

#include "kernels/common/cuda/reduce.cuh"
#include "kernels/correlation/cuda/tiles.cuh"

namespace keel::internal::correlation {
namespace {

// Adds one stage, from this thread's first weight and first source pixel. Weights are loaded as the
// window reaches them.
template <Tiling kTiling, int kRows, int kChannels>
__device__ __forceinline__ void AddStage(Quad (&sums)[kRows][kChannels], const float* weights,
                                         const float* source) {
  constexpr RegisterGradientShape kShape = GradientShapeOf(kTiling);
  constexpr int kCount = kShape.run + 1, kSpacing = kShape.spacing, kPerQuad = 4 / kSpacing;
  Quad weight[kRows][kCount];
  KEEL_UNROLL
  for (int quad = 0; quad <= kShape.run / kPerQuad; ++quad) {
    KEEL_UNROLL
    for (int n = 0; n < kPerQuad * kRows; ++n) {
      const int i = quad * kPerQuad + n / kRows, r = n % kRows;
      if (i >= kCount) continue;
      weight[r][i] =
          Quad::Load(weights + r * kShape.row_lanes * kShape.weights_pitch() + i * kShape.width());
    }
    KEEL_UNROLL
    for (int c = 0; c < kChannels; ++c) {
      const Quad window = Quad::Load(source + 2 * c * kShape.source_pitch() + 4 * quad);
      ForTerms<kSpacing, kCount>(quad, [&](int i, int k, int at) {
        KEEL_UNROLL
        for (int r = 0; r < kRows; ++r)
          sums[r][c].at[k] = fmaf(weight[r][i].at[k], window.at[at], sums[r][c].at[k]);
      });
    }
  }
}

template <Tiling kTiling>
__global__ void __launch_bounds__(32 * GradientShapeOf(kTiling).warps,
                                  12 / GradientShapeOf(kTiling).warps)
    RegisterGradient(const __grid_constant__ Problem p,
                     const __grid_constant__ RegisterGradientPlan plan) {
  constexpr RegisterGradientShape kShape = GradientShapeOf(kTiling);
  constexpr int kRows = kShape.rows, kRowLanes = kShape.row_lanes, kChannels = kShape.channels,
                kRun = kShape.run, kSpacing = kShape.spacing, kWidth = kShape.width();
  constexpr int kWeightsSize = kShape.height() * kShape.weights_pitch();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  uint32_t index = blockIdx.x;
  const int block_channel = TakeCoordinate(index, plan.blocks_channel) * kShape.depth();
  const int block_x = TakeCoordinate(index, plan.blocks_x) * kWidth,
            block_row = TakeCoordinate(index, plan.blocks_y) * kShape.height();
  const Place place(plan.places, index);
  // A thread's rows and channels alternate with its neighbours'.
  const int row = lane % kRowLanes, channel = warp * 2 * kChannels + lane / kRowLanes % 2,
            column = lane / (2 * kRowLanes) * 4;

  const Walk& walk = plan.walk;
  const SourceRows rows(p, walk, place, block_row, kShape.height());
  constexpr Tile kTile(kShape.source_pitch(), 4, 32 * kShape.warps);
  TileLoader<float> loader(kTile);
  Quad sums[kRows][kChannels] = {};
#pragma unroll 1
  for (int run = 0; run < plan.runs; ++run) {
    const int v0 = run * kRun - plan.lead, shift = (walk.first_x + v0) * kSpacing;
    const bool used = loader.column() < kWidth + kRun * kSpacing;
    loader.Aim(place, plan.source, rows.begin, used ? block_x + shift + loader.column() : kOutside,
               block_channel);

    // A warp copies lines of 32 pixels of the weights, a pixel to a lane.
    constexpr int kLines = kShape.height() * kWidth / 32 / kShape.warps;
    struct Line {
      const float* from;
      uint32_t to, indices;  // A bit for each index that exists and looks inside the image.
      int u;
    } lines[kLines];
    KEEL_UNROLL
    for (int n = 0; n < kLines; ++n) {
      const int line = warp * kLines + n, r = line / (kWidth / 32),
                pixel = line % (kWidth / 32) * 32 + lane, x = block_x + pixel;
      // A run's last index is the next one's first.
      const int low = Max(Max(-v0, 0), CeilDiv(-(x + shift), kSpacing));
      const int high = Min(run + 1 == plan.runs ? p.x.patch - v0 : kRun,
                           CeilDiv(place.width - (x + shift), kSpacing));
      const bool any = low < high && x < place.width && block_row + r < place.height;
      lines[n] = {Upstream<float>(p, walk, place, rows.begin, block_row + r, x, v0),
                  SharedAddress(DynamicShared<float>() + r * kShape.weights_pitch() + pixel),
                  InRegister(any ? (1U << high) - (1U << low) : 0),
                  rows.begin - (block_row + r + walk.first_y)};
    }
    const int64_t index_bytes = InRegister(walk.index * 4);
    const auto fetch = [&](int, int stage) {
      loader.Load(DynamicShared<float>() + stage + kWeightsSize, kShape.depth(),
                  Min(kShape.depth(), p.channels - block_channel), plan.source.image.y * p.y.step);
      KEEL_UNROLL
      for (Line& line : lines) {
        const uint32_t indices = InBounds(line.u++, p.y.patch) ? line.indices : 0;
        const float* from = line.from;
        KEEL_UNROLL
        for (int i = 0; i <= kRun; ++i, from = AddBytes(from, index_bytes))
          CopyAsync<4>(line.to + 4 * (stage + i * kWidth), from, (indices >> i & 1) != 0 ? 4 : 0);
        line.from = InRegister(line.from + walk.source_row);
      }
    };

    Pipeline<2>(rows.count, kShape.stage_size(), fetch, [&](int, int stage) {
      const float* own = DynamicShared<float>() + stage + column;
      AddStage<kTiling>(sums, own + row * kShape.weights_pitch(),
                        own + kWeightsSize + channel * kShape.source_pitch());
    });
  }

  const int x = block_x + column, y = block_row + row, c0 = block_channel + channel;
  if (x >= place.width) return;
  const Image& gradient = p.gradient;
  float* const origin =
      place.Row<float>(gradient, y) + place.X(x) * gradient.x + c0 * gradient.channel;
  const int64_t pixel_stride = gradient.x * p.x.step,
                row_stride = kRowLanes * gradient.y * p.y.step,
                channel_bytes = InRegister(2 * gradient.channel * 4);
  const int channels = InRegister(p.channels - c0);
  float all = 0;
  WithQuadWriter(plan.whole_quads, place.width - x, pixel_stride, [&](auto write) {
    KEEL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (y + r * kRowLanes >= place.height) break;
      float* out = origin + r * row_stride;
      KEEL_UNROLL
      for (int c = 0; c < kChannels; ++c, out = AddBytes(out, channel_bytes)) {
        if (2 * c >= channels) break;
        KEEL_UNROLL
        for (float& sum : sums[r][c].at) all += sum *= p.scale_f32;
        write(out, sums[r][c]);
      }
    }
  });
  if (isfinite(all)) return;
#pragma unroll 1
  for (int n = 0; n < kRows * kChannels * 4; ++n) {
    const int r = n / 4 / kChannels, c = n / 4 % kChannels, k = n % 4;
    if (y + r * kRowLanes >= place.height || 2 * c >= channels || x + k >= place.width) continue;
    float& result = AddBytes(origin, c * channel_bytes)[r * row_stride + k * pixel_stride];
    if (isfinite(result)) continue;
    result =
        p.ExactGradient<float>(place.image, c0 + 2 * c, place.Y(y + r * kRowLanes), place.X(x + k));
  }
}

}  // namespace

RegisterGradientKernel GetRegisterGradientKernel(Tiling tiling) {
  using enum Tiling;
  constexpr RegisterGradientKernel kKernels[] = {RegisterGradient<kDense>, RegisterGradient<kSmall>,
                                                 RegisterGradient<kDilated>,
                                                 RegisterGradient<kOneRow>};
  return kKernels[static_cast<int>(tiling)];
}

}  // namespace keel::internal::correlation
