#include "benchmarks/sweep.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "benchmarks/catalogue.h"
#include "kernels/common/tunable.h"
#include "kernels/correlation/cuda/tuning.h"
#include "kernels/cross_entropy/cuda/tuning.h"
#include "kernels/pair_gather/tuning.h"

namespace keel::benchmarks {
namespace {

using internal::Tunable;

struct Candidates {
  const char* name;
  const Tunable& tunable;
  std::vector<int> values;
  std::vector<std::string_view> workloads;  // Those whose name holds all of these.
};

std::vector<Candidates> AllCandidates() {
  using namespace internal::correlation;  // NOLINT(google-build-using-namespace)
  using namespace internal::pair_gather;  // NOLINT(google-build-using-namespace)
  const auto& rows = internal::cross_entropy::kTuning;
  return {
      {"batches", rows.batches, {2, 8}, {"cross_entropy", "bf16"}},
      {"forward_max_threads",
       rows.forward_max_threads,
       {64, 128, 512},
       {"cross_entropy", "forward"}},
      {"small_group_block", rows.small_group_block, {64, 256}, {"cross_entropy", "x256/"}},
      {"threads_per_multiprocessor",
       rows.threads_per_multiprocessor,
       {240, 960},
       {"cross_entropy", "bf16"}},
      {"tile_bytes", rows.tile_bytes, {8 << 10, 16 << 10}, {"cross_entropy", "x19x"}},
      {"kSharedBytes", kSharedBytes, {64 << 10, 200 << 10}, {"correlation"}},
      {"kRegisterDepth", kRegisterDepth, {4, 16}, {"correlation", "forward/f32"}},
      {"kWarpsPerMultiprocessor", kWarpsPerMultiprocessor, {1, 8}, {"pwc", "f32"}},
      {"kTensorStageDepth", kTensorStageDepth, {16, 64}, {"correlation", "forward/bf16"}},
      {"kTensorGradientWarpsX", kTensorGradientWarpsX, {1, 2}, {"correlation", "backward/bf16"}},
      {"kGpuBandBytes", kGpuBandBytes, {8 << 20, 64 << 20}, {"contrastive"}},
      {"kElementsPerMember", kElementsPerMember, {2, 8}, {"contrastive"}},
      {"kProductBlocksPerMultiprocessor", kProductBlocksPerMultiprocessor, {2, 4}, {"contrastive"}},
  };
}

}  // namespace

std::vector<Workload> Sweep(const std::vector<Workload>& workloads, bool quick) {
  std::vector<Workload> sweep;
  for (const Workload& usual : workloads) {
    if (!quick && !IsHeadline(usual)) continue;
    sweep.push_back(usual);
    for (const Candidates& candidates : AllCandidates()) {
      const auto in_name = [&](std::string_view part) {
        return absl::StrContains(usual.name, part);
      };
      if (!std::ranges::all_of(candidates.workloads, in_name)) continue;
      for (const int value : candidates.values) {
        Workload& trial = sweep.emplace_back(usual);
        trial.same_as = usual.name;
        absl::StrAppend(&trial.name, " ", candidates.name, "=", value);
        trial.run = [run = usual.run, &tunable = candidates.tunable, value](
                        Context& context, const Views& in, const Views& out) {
          const Tunable::Trial changed(tunable, value);
          return run(context, in, out);
        };
      }
    }
  }
  return sweep;
}

}  // namespace keel::benchmarks
