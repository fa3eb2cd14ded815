// Plans and launches the f16 and bf16 kernels.

#include <algorithm>
#include <cstdint>

#include "guards/status_macros.h"
#include "kernels/correlation/cuda/launch.h"

namespace keel::internal::correlation {
namespace {

constexpr int kVector = 8;  // Elements in 16 bytes.

int Lead(int first) { return first & (kVector - 1); }

// Chunks are whole vectors, so that all have the same lead.
PatchChunks SplitPatch(const Problem& p, int first, int widest) {
  const int chunk = p.x.patch <= widest ? p.x.patch : widest / kVector * kVector;
  return {chunk, CeilDiv(p.x.patch, chunk), Lead(first)};
}

}  // namespace

absl::Status LaunchTensorProduct(Operation& op, const Problem& p) {
  const auto reach = [&](TensorProductShape shape) {
    return shape.tiles * 8 - (kWarpPixels - 1) - Lead(p.x.first);
  };
  const TensorProductTuning tuning = p.y.patch == 1                    ? kOneRowPatchTuning
                                     : p.x.patch <= reach(kSmallPatch) ? kSmallPatchTuning
                                                                       : kLargePatchTuning;
  const int rows = tuning.shape.rows, tiles_x = CeilDiv(p.x.Length(), kWarpPixels);
  TensorProductPlan plan{.places = Places(p),
                         .patch = SplitPatch(p, p.x.first, reach(tuning.shape)),
                         .warps_x = Even(tiles_x, tuning.warps_x),
                         .warps_first = tuning.warps_first,
                         .warps_second = tuning.warps_second};
  plan.blocks_chunk = plan.patch.chunks;
  const auto blocks = [&] {
    const int second_rows = p.y.patch + plan.warps_first * rows - 1;
    plan.warps_second = Even(second_rows, plan.warps_second);
    plan.blocks_x = CeilDiv(tiles_x, plan.warps_x);
    plan.blocks_first = CeilDiv(p.y.Length(), plan.warps_first * rows);
    plan.blocks_second = CeilDiv(second_rows, plan.warps_second);
    return plan.places.count * plan.blocks_x * plan.blocks_first * plan.blocks_second *
           plan.patch.chunks;
  };
  for (Divisor* warps : {&plan.warps_first, &plan.warps_x, &plan.warps_second}) {
    while (blocks() < op.limits().multiprocessors && *warps > 1) *warps = (*warps + 1) / 2;
  }
  const int64_t grid = blocks();

  const int warps = plan.warps_x * plan.warps_first * plan.warps_second;
  plan.first_width = plan.warps_x * kWarpPixels;
  plan.second_width = plan.first_width - kWarpPixels + tuning.shape.tiles * 8;
  // An odd multiple of 8 puts the channels of one fragment in different banks.
  const int pitch =
      plan.warps_first * rows * plan.first_width + plan.warps_second * plan.second_width + 8;
  plan.tile = Tile(pitch, 2, warps * 32);
  const auto [depth, bytes] = Stages(op, p, grid, pitch, kTensorDepth, TuningOf(op).tensor_depth);
  plan.depth = depth;
  plan.steps = CeilDiv(p.channels, depth);
  plan.whole_quads = WholeQuads(p, p.volume, p.wide_volume ? 4 : 2);
  KEEL_RETURN_IF_ERROR(Pack(op, p, {{&p.input1, &plan.first}, {&p.input2, &plan.second}}));
  return op.Launch(
      GetTensorProductKernel(p.dtype, tuning.shape),
      {grid, warps * 32, std::max(bytes, warps * DiagonalsOf(tuning.shape.tiles) * kBandPitch * 4)},
      p, plan);
}

absl::Status LaunchTensorGradient(Operation& op, const Problem& p) {
  const TensorGradientShape shape = p.y.patch == 1 ? kOneRowTiles : kTallTiles;
  const int tiles_x = CeilDiv(p.x.Length(), kWarpPixels),
            tiles_channel = CeilDiv(p.channels, shape.channels);
  TensorGradientPlan plan{.places = Places(p), .walk = Walk(p)};
  plan.patch = SplitPatch(p, plan.walk.first_x, kTensorGradientChunk);
  plan.warps_channel = Even(tiles_channel, kTensorGradientWarps / std::min(tiles_x, 2));
  plan.warps_x = Even(tiles_x, std::min(TuningOf(op).tensor_gradient_warps_x,
                                        kTensorGradientWarps / plan.warps_channel));
  plan.window = RoundUp(kWarpPixels - 1 + plan.patch.lead + plan.patch.chunk, kTensorDepth);
  plan.stages = shape.rows == 1 ? 1 : 2;
  plan.blocks_y = CeilDiv(p.y.Length(), shape.rows);
  // Odd numbers of vectors keep ldmatrix's eight rows in different banks. Half the banks between
  // band matrices does the same for the two that one warp's writes fall in.
  plan.band_pitch = plan.window + kVector;
  plan.band_size = kWarpPixels * plan.band_pitch + 4 * kVector;
  const auto configure = [&]() -> LaunchConfig {
    const int threads = plan.warps_x * plan.warps_channel * 32;
    plan.blocks_x = CeilDiv(tiles_x, plan.warps_x);
    plan.blocks_channel = CeilDiv(tiles_channel, plan.warps_channel);
    plan.tile = Tile((plan.warps_x - 1) * kWarpPixels + plan.window + kVector, 2, threads);
    plan.stage_size = shape.rows * plan.warps_x * plan.band_size +
                      plan.warps_channel * shape.channels * plan.tile.pitch;
    return {plan.places.count * plan.blocks_x * plan.blocks_y * plan.blocks_channel, threads,
            int64_t{plan.stages} * plan.stage_size * 2};
  };
  for (Divisor* warps : {&plan.warps_x, &plan.warps_channel}) {
    while (*warps > 1 && (configure().blocks < op.limits().multiprocessors ||
                          configure().shared_bytes > SharedBudget(op))) {
      *warps = (*warps + 1) / 2;
    }
  }
  const LaunchConfig config = configure();
  KEEL_RETURN_IF_ERROR(Pack(op, p, {{&p.source(), &plan.source}}));
  return op.Launch(GetTensorGradientKernel(p.dtype, shape), config, p, plan);
}

}  // namespace keel::internal::correlation
