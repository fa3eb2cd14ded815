// Runs the benchmarks on simulated GPUs, which count and do not time.

#ifndef KEEL_BENCHMARKS_HARNESS_SIMULATED_H_
#define KEEL_BENCHMARKS_HARNESS_SIMULATED_H_

#include <mutex>

#include "benchmarks/harness/runner.h"
#include "guards/status_macros.h"
#include "tests/sim/sim.h"

namespace keel::benchmarks {

inline Hooks Simulated(Hooks hooks = {}) {
  hooks.count = [](Instance& instance) -> absl::StatusOr<double> {
    static std::mutex one_recording;
    const std::lock_guard lock(one_recording);
    sim::RecordLaunches();
    absl::Status status = instance.Run();
    if (status.ok()) status = instance.Verify().status();
    sim::Counts counts;
    for (const sim::LaunchRecord& launch : sim::TakeLaunches()) counts += launch.counts;
    KEEL_RETURN_IF_ERROR(status);
    return counts.warp_instructions;
  };
  return hooks;
}

}  // namespace keel::benchmarks

#endif  // KEEL_BENCHMARKS_HARNESS_SIMULATED_H_
