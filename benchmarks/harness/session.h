// One run: each workload on each column, as benchmarks of Google Benchmark.

#ifndef KEEL_BENCHMARKS_HARNESS_SESSION_H_
#define KEEL_BENCHMARKS_HARNESS_SESSION_H_

#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "benchmark/benchmark.h"
#include "benchmarks/harness/runner.h"
#include "benchmarks/report/results.h"
#include "guards/inventory.h"

namespace keel::benchmarks {

class Session {
 public:
  struct Options {
    std::vector<Device> devices;
    std::string gpu_error;
    bool concurrent = false;
    double heat_seconds = 0;
    std::function<void(const Results&)> on_result;  // Called after each, by one thread at a time.
  };

  Session(const Hooks& hooks, Options options);

  // `workloads` must outlive the session.
  void Register(const std::vector<Workload>& workloads);

  const Results& results() const { return results_; }
  // Set if the input itself was at fault, such as by a bad label.
  const absl::Status& input_error() const { return input_error_; }

 private:
  struct Target {
    std::vector<Device> devices;
    std::optional<GpuInfo> gpu;
    bool has_ceilings = false;
  };

  void Benchmark(::benchmark::State& state, const Workload& workload, size_t column);
  absl::StatusOr<const Expectation*> Expect(const Workload& workload);

  const Hooks& hooks_;
  const Options options_;
  std::vector<Target> targets_;
  Results results_;
  std::mutex mutex_;
  const Workload* expected_for_ = nullptr;
  absl::StatusOr<Expectation> expected_;
  absl::Status input_error_;
  const std::vector<Workload>* workloads_ = nullptr;
};

}  // namespace keel::benchmarks

#endif  // KEEL_BENCHMARKS_HARNESS_SESSION_H_
