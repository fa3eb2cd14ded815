// Block shapes for correlation. They follow from counts of instructions and cache traffic; none has
// been timed on hardware. Launchers shrink them for small images.

#ifndef KEEL_KERNELS_CORRELATION_CUDA_TUNING_H_
#define KEEL_KERNELS_CORRELATION_CUDA_TUNING_H_

#include "kernels/common/tunable.h"
#include "kernels/correlation/cuda/kernels.h"

namespace keel::internal::correlation {

// Two blocks fit on a multiprocessor of an H100. GPUs with less use what they have.
inline constexpr Tunable kSharedBytes{96 << 10};
// Channels in a stage of a product, unless the grid is so small that only latency counts.
inline constexpr Tunable kRegisterDepth{8};
inline constexpr Tunable kTensorStageDepth{32};

// The most that a block takes of each. RegisterProductPlan explains them.
struct RegisterProductTuning {
  Tiling tiling;
  int runs, seconds;
};
// PWC-Net: 32 pixels of four rows, by the twelve rows that they reach.
inline constexpr RegisterProductTuning kDenseTuning = {Tiling::kDense, 1, 6};
// Its smaller levels: half the tile for each thread.
inline constexpr RegisterProductTuning kSmallTuning = {Tiling::kSmall, 1, 5};
// FlowNetC: 64 pixels of four rows by four rows, in eight warps.
inline constexpr RegisterProductTuning kDilatedTuning = {Tiling::kDilated, 2, 2};
// Stereo: rows share nothing, so a block is wide, to spread the cost of its halo.
inline constexpr RegisterProductTuning kOneRowTuning = {Tiling::kOneRow, 4, 1};

// A multiprocessor has four schedulers. With fewer warps than this, tiles are made smaller.
inline constexpr Tunable kWarpsPerMultiprocessor{3};
// A thread that shares out the channels keeps at least this many, which pays for adding the parts.
inline constexpr int kLeastChannelsInSlice = 12;
// The blocks of a small tiling have at least this many threads, if only to load.
inline constexpr int kLeastLoaders = 128;

// An f32 sum of n equal terms can be off by n / 4 units in its last place.
inline constexpr int kMostChannelsInOneSum = 512, kChannelsInSum = 64;

// In warps.
struct TensorProductTuning {
  TensorProductShape shape;
  int warps_x, warps_first, warps_second;
};
// PWC-Net: two rows with a patch of 9 reach ten rows, in two blocks of five.
inline constexpr TensorProductTuning kSmallPatchTuning = {kSmallPatch, 2, 1, 5};
// FlowNetC: four rows by four rows reads each input least often for 16 warps.
inline constexpr TensorProductTuning kLargePatchTuning = {kLargePatch, 2, 2, 4};
inline constexpr TensorProductTuning kOneRowPatchTuning = {kOneRowPatch, 8, 1, 1};

inline constexpr int kTensorGradientWarps = 8;
inline constexpr Tunable kTensorGradientWarpsX{4};
// A patch row wider than this is taken in chunks.
inline constexpr int kTensorGradientChunk = 48;

}  // namespace keel::internal::correlation

#endif  // KEEL_KERNELS_CORRELATION_CUDA_TUNING_H_
