// Times one piece of work on a context, and measures a device's ceilings. It never changes clocks.

#ifndef KEEL_BENCHMARKS_HARNESS_TIMING_H_
#define KEEL_BENCHMARKS_HARNESS_TIMING_H_

#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "benchmarks/report/results.h"
#include "guards/context.h"

namespace keel::benchmarks {

using Work = std::function<absl::Status()>;

class Stopwatch {
 public:
  // Warms up. On a GPU it uses CUDA events, and replays a graph if the work is `capturable`, so
  // that short kernels are not timed by their launches.
  static absl::StatusOr<std::unique_ptr<Stopwatch>> Start(Context& context, Work work,
                                                          bool capturable);

  virtual ~Stopwatch() = default;
  // Seconds for one run, with whatever the previous run left in the caches.
  virtual absl::StatusOr<double> Warm() = 0;
  // The same after the L2 cache was flushed. 0 on the CPU.
  virtual absl::StatusOr<double> Cold() = 0;
};

absl::Status MeasureCeilings(Device device, Column& column);

// For timing.cc.
absl::StatusOr<std::unique_ptr<Stopwatch>> StartGpuStopwatch(Context& context, Work work,
                                                             bool capturable);

}  // namespace keel::benchmarks

#endif  // KEEL_BENCHMARKS_HARNESS_TIMING_H_
