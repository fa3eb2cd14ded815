#include "benchmarks/harness/session.h"

#include <algorithm>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "benchmarks/harness/timing.h"
#include "guards/status_macros.h"

namespace keel::benchmarks {
namespace {

std::string CpuName() {
  std::ifstream info("/proc/cpuinfo");
  std::string line;
  while (std::getline(info, line) && !line.starts_with("model name")) {
  }
  const absl::StatusOr<Context> context = Context::Create(Device::Cpu());
  return absl::StrCat(info ? line.substr(line.find(':') + 2) : "CPU", ", ",
                      context.ok() ? context->threads() : 1, " threads");
}

// Keeps a GPU busy, and notes what limits it meanwhile.
absl::Status Heat(Stopwatch& stopwatch, const GpuInfo& gpu, double seconds,
                  std::string& throttled) {
  const absl::Time end = absl::Now() + absl::Seconds(seconds);
  for (int turn = 1; absl::Now() < end; ++turn) {
    KEEL_RETURN_IF_ERROR(stopwatch.Warm().status());
    if (turn % 25 == 0 && throttled.empty()) throttled = ThrottleReasons(gpu);
  }
  return absl::OkStatus();
}

}  // namespace

Session::Session(const Hooks& hooks, Options options)
    : hooks_(hooks), options_(std::move(options)) {
  const std::vector<Device>& devices = options_.devices;
  results_ = {absl::FormatTime("%Y-%m-%dT%H:%M:%SZ", absl::Now(), absl::UTCTimeZone()),
              options_.gpu_error, hooks.count != nullptr, options_.concurrent};
  std::vector<GpuInfo> gpus;
  if (std::ranges::any_of(devices, &Device::is_cuda)) gpus = ListGpus().value_or(gpus);
  for (Device device : devices) {
    Target target{{device}};
    Column column{device.ToString(), device.is_cuda() ? "" : CpuName()};
    if (device.is_cuda() && device.ordinal() < std::ssize(gpus)) {
      const GpuInfo& gpu = target.gpu.emplace(gpus[device.ordinal()]);
      column = {column.device, gpu.name, gpu.uuid, gpu.smi_index.value_or(-1)};
    }
    if (hooks.on_group && !targets_.empty()) {
      target.devices.insert(target.devices.begin(), targets_.back().devices.begin(),
                            targets_.back().devices.end());
      column = {absl::StrCat(results_.columns.back().device, "+", device.ordinal()),
                absl::StrCat(target.devices.size(), " GPUs")};
    }
    targets_.push_back(target);
    results_.columns.push_back(column);
  }
}

void Session::Register(const std::vector<Workload>& workloads) {
  workloads_ = &workloads;
  for (const Workload& workload : workloads) {
    // With several columns, each has a thread, and Google Benchmark starts them together.
    const auto add = [&](const std::string& suffix, const std::vector<size_t>& columns) {
      auto* benchmark = ::benchmark::RegisterBenchmark(
          absl::StrCat(workload.name, "/", suffix),
          [this, &workload, columns](::benchmark::State& state) {
            Benchmark(state, workload, columns[state.thread_index()]);
          });
      benchmark->UseManualTime()->Unit(::benchmark::kMicrosecond);
      if (columns.size() > 1) benchmark->Threads(static_cast<int>(columns.size()));
    };
    std::vector<size_t> together;
    for (size_t i = 0; i < targets_.size(); ++i) {
      const bool gpu = targets_[i].devices[0].is_cuda();
      if (gpu && results_.concurrent) {
        together.push_back(i);
      } else if (gpu || workload.on_cpu) {
        add(results_.columns[i].device, {i});
      }
    }
    if (!together.empty()) add("all_gpus", together);
  }
}

absl::StatusOr<const Expectation*> Session::Expect(const Workload& workload) {
  const std::lock_guard lock(mutex_);
  if (const Workload* previous = std::exchange(expected_for_, &workload); previous != &workload) {
    absl::FPrintF(stderr, "[%d/%d] %s\n", &workload - workloads_->data() + 1, workloads_->size(),
                  workload.name);
    const bool known =
        previous != nullptr && !workload.same_as.empty() &&
        (workload.same_as == previous->name || workload.same_as == previous->same_as);
    if (!known) expected_ = Expectation::Of(workload);
    if (workload.shows != nullptr) input_error_.Update(expected_.status());
  }
  KEEL_RETURN_IF_ERROR(expected_.status());
  return &*expected_;
}

void Session::Benchmark(::benchmark::State& state, const Workload& workload, size_t column) {
  Target& target = targets_[column];
  Measurement m{.workload = workload.name,
                .device = results_.columns[column].device,
                .bytes = workload.bytes,
                .flops = workload.flops};
  std::unique_ptr<Instance> instance;
  std::unique_ptr<Stopwatch> stopwatch;
  absl::Status status = [&]() -> absl::Status {
    KEEL_ASSIGN_OR_RETURN(const Expectation* expected, Expect(workload));
    if (!hooks_.count && !hooks_.on_group && !target.has_ceilings) {
      KEEL_RETURN_IF_ERROR(MeasureCeilings(target.devices[0], results_.columns[column]));
      target.has_ceilings = true;
    }
    KEEL_ASSIGN_OR_RETURN(instance, hooks_.on_group
                                        ? hooks_.on_group(workload, *expected, target.devices)
                                        : Instantiate(workload, *expected, target.devices[0]));
    if (hooks_.count && target.gpu) {
      KEEL_ASSIGN_OR_RETURN(m.warp_instructions, hooks_.count(*instance));
    } else {
      KEEL_RETURN_IF_ERROR(instance->Run());
    }
    KEEL_ASSIGN_OR_RETURN(const double mean, instance->Verify());
    if (workload.shows != nullptr)
      std::tie(m.shows, m.value) = std::pair(workload.shows, absl::StrFormat("%#.7g", mean));
    if (hooks_.count) return absl::OkStatus();
    KEEL_ASSIGN_OR_RETURN(stopwatch, Stopwatch::Start(
                                         instance->context(), [&] { return instance->Run(); },
                                         instance->capturable()));
    return absl::OkStatus();
  }();

  // Every thread must enter the loop, which holds the barriers.
  std::vector<double> warm, cold;
  const auto sample = [&](absl::StatusOr<double> (Stopwatch::*take)(),
                          std::vector<double>& samples) {
    const absl::StatusOr<double> seconds = (*stopwatch.*take)();
    status.Update(seconds.status());
    samples.push_back(seconds.value_or(0));
  };
  if (stopwatch == nullptr)
    status.ok() ? state.SkipWithMessage("simulated, so not timed")
                : state.SkipWithError(std::string(status.message()));
  for ([[maybe_unused]] auto iteration : state) {
    if (warm.empty() && target.gpu)
      status.Update(Heat(*stopwatch, *target.gpu, options_.heat_seconds, m.throttled));
    sample(&Stopwatch::Warm, warm);
    state.SetIterationTime(warm.back());
    if (status.ok()) continue;
    state.SkipWithError(std::string(status.message()));
    break;
  }
  if (!warm.empty() && target.gpu && m.throttled.empty())
    m.throttled = ThrottleReasons(*target.gpu);
  while (status.ok() && cold.size() < std::min<size_t>(warm.size(), 100))
    sample(&Stopwatch::Cold, cold);
  // A device may go wrong only once it is hot.
  if (status.ok() && !warm.empty() && target.gpu) status = instance->Verify().status();
  if (!status.ok()) {
    m.status = absl::IsDataLoss(status) ? "wrong" : "failed";
    m.message = status.message();
  } else if (!warm.empty()) {
    m.seconds = Quantile(warm, 0.5);
    m.spread = (Quantile(warm, 0.75) - Quantile(warm, 0.25)) / m.seconds;
    m.samples = static_cast<int>(warm.size());
    m.cold_seconds = Quantile(cold, 0.5);
    state.SetBytesProcessed(static_cast<int64_t>(m.bytes) * state.iterations());
  }

  // Google Benchmark may run a benchmark again. The last run stands, unless an earlier one went
  // wrong.
  const std::lock_guard lock(mutex_);
  std::erase_if(results_.measurements, [&](const Measurement& old) {
    return old.workload == m.workload && old.device == m.device && old.status == "ok";
  });
  if (results_.Find(m.workload, m.device) == nullptr) results_.measurements.push_back(m);
  options_.on_result(results_);
}

}  // namespace keel::benchmarks
