// The launchers of the tiled kernels, and what they share.

#ifndef KEEL_KERNELS_CORRELATION_CUDA_LAUNCH_H_
#define KEEL_KERNELS_CORRELATION_CUDA_LAUNCH_H_

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <utility>

#include "absl/status/status.h"
#include "guards/operation.h"
#include "kernels/correlation/cuda/kernels.h"
#include "kernels/correlation/cuda/tuning.h"

namespace keel::internal::correlation {

absl::Status LaunchRegisterProduct(Operation& op, Problem p);
absl::Status LaunchRegisterGradient(Operation& op, Problem p);
absl::Status LaunchTensorProduct(Operation& op, const Problem& p);
absl::Status LaunchTensorGradient(Operation& op, const Problem& p);

// Gives each input as Planes: itself if it already is, and otherwise a packed copy.
absl::Status Pack(Operation& op, const Problem& p,
                  std::initializer_list<std::pair<const Image*, Planes*>> inputs);

// Whether every four pixels of an output with these strides can be written by one store.
inline bool WholeQuads(const Problem& p, const void* data, int element_bytes, int64_t pixel_stride,
                       int64_t other_strides_ored) {
  return p.x.step == 1 && pixel_stride == 1 && (other_strides_ored | p.x.size) % 4 == 0 &&
         reinterpret_cast<uintptr_t>(data) % (4 * element_bytes) == 0;
}
inline bool WholeQuads(const Problem& p, const Volume& v, int element_bytes) {
  return WholeQuads(p, v.data, element_bytes, v.x, v.batch | v.group | v.u | v.v | v.y);
}

inline Tuning TuningOf(const Operation& op) { return TuningFor(op.limits(), kTunings); }

inline int SharedBudget(const Operation& op) {
  return std::min(TuningOf(op).shared_bytes, op.limits().shared_bytes_per_block);
}

// The smallest block size that covers `extent` in as few blocks as `most` does.
inline int Even(int extent, int most) { return CeilDiv(extent, CeilDiv(extent, most)); }

// A product's channels per stage, a multiple of `step`, and the bytes of all its stages. A grid
// that leaves the GPU idle waits for memory once per stage, and so takes stages as deep as fit.
inline std::pair<int, int> Stages(const Operation& op, const Problem& p, int64_t blocks, int pitch,
                                  int step, int usual_depth) {
  const int channel_bytes = pitch * SizeOf(p.dtype);
  int most = SharedBudget(op) / (kProductStages * channel_bytes);
  if (blocks > 2 * op.limits().multiprocessors) most = std::min(most, usual_depth);
  most = std::min(most, std::max(usual_depth, CeilDiv(p.channels, kProductStages)));
  const int depth = Even(CeilDiv(p.channels, step), std::max(most / step, 1)) * step;
  return {depth, std::min(kProductStages, CeilDiv(p.channels, depth)) * depth * channel_bytes};
}

}  // namespace keel::internal::correlation

#endif  // KEEL_KERNELS_CORRELATION_CUDA_LAUNCH_H_
