// The program behind every benchmark target: flags, Google Benchmark, and the reports.

#ifndef KEEL_BENCHMARKS_HARNESS_RUNNER_H_
#define KEEL_BENCHMARKS_HARNESS_RUNNER_H_

#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "benchmarks/workloads/workload.h"

namespace keel::benchmarks {

struct Hooks {
  // On simulated GPUs: runs the instance and returns its warp instructions. Nothing is then timed.
  std::function<absl::StatusOr<double>(Instance&)> count;

  // For sharded operations, whose columns are the first 1, 2, ... of the GPUs.
  std::function<std::vector<Workload>(bool quick)> sharded_workloads;
  std::function<absl::StatusOr<std::unique_ptr<Instance>>(const Workload&, const Expectation&,
                                                          const std::vector<Device>&)>
      on_group;
};

// Returns 0, or 1 if a device was wrong or failed, or 2 for bad flags or input.
int Main(int argc, char** argv, const Hooks& hooks = {});

}  // namespace keel::benchmarks

#endif  // KEEL_BENCHMARKS_HARNESS_RUNNER_H_
