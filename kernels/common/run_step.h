// Runs the steps of step.h on an operation's device.

#ifndef KEEL_KERNELS_COMMON_RUN_STEP_H_
#define KEEL_KERNELS_COMMON_RUN_STEP_H_

#include <algorithm>
#include <bit>
#include <cstdint>

#include "absl/status/status.h"
#include "guards/operation.h"
#include "kernels/common/dispatch.h"
#include "kernels/common/step.h"

namespace keel::internal {

// Elements in a CPU task: enough to hide the cost of handing it out.
inline constexpr int64_t kCpuTaskElements = 1 << 14;
// A GPU team grows until each member has at most this many elements of an item.
inline constexpr int kElementsPerMember = 4;
// Items of at least this many elements get a whole block, where the step allows it.
inline constexpr int kBlockTeamElements = 2048;

enum class Widest : uint8_t { kWarp, kBlock };

template <typename Step>
absl::Status RunStep(OnCuda, Operation& op, const Step& step, int64_t items, int64_t elements = 1,
                     Widest widest = Widest::kWarp) {
  const int team_bits =
      widest == Widest::kBlock && elements >= kBlockTeamElements
          ? std::countr_zero<unsigned>(kStepThreads)
          : std::min<int>(
                std::bit_width<uint64_t>(std::max<int64_t>(elements - 1, 0) / kElementsPerMember),
                5);
  return op.Launch(GetStepKernel<Step>(), {CeilDiv(items << team_bits, kStepThreads), kStepThreads},
                   step, items, team_bits);
}

template <typename Step>
absl::Status RunStep(OnCpu, Operation& op, const Step& step, int64_t items, int64_t elements = 1,
                     Widest /*widest*/ = Widest::kWarp) {
  return op.ForRanges(items, kCpuTaskElements / std::max<int64_t>(elements, 1),
                      [&](int64_t begin, int64_t end, int) { RunStepOnCpu(step, begin, end); });
}

// For `items` items of about `elements` elements each.
template <typename Step>
absl::Status RunStep(Operation& op, const Step& step, int64_t items, int64_t elements = 1,
                     Widest widest = Widest::kWarp) {
  return Dispatch(
      op, [&](auto backend) { return RunStep(backend, op, step, items, elements, widest); });
}

}  // namespace keel::internal

#endif  // KEEL_KERNELS_COMMON_RUN_STEP_H_
