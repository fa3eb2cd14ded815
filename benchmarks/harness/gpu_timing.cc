#include <cuda_runtime_api.h>

#include <algorithm>

#include "benchmarks/harness/ceilings.h"
#include "benchmarks/harness/timing.h"
#include "guards/buffer.h"
#include "guards/operation.h"
#include "guards/status_macros.h"

namespace keel::benchmarks {
namespace {

class GpuStopwatch final : public Stopwatch {
 public:
  GpuStopwatch(Context& context, Work work) : context_(context), work_(std::move(work)) {}

  ~GpuStopwatch() override {
    const Operation op(context_, "timing");
    for (cudaGraphExec_t graph : {once_, batch_}) {
      if (graph != nullptr) cudaGraphExecDestroy(graph);
    }
    for (cudaEvent_t event : events_) {
      if (event != nullptr) cudaEventDestroy(event);
    }
  }

  absl::Status Prepare(bool capturable) {
    Operation op(context_, "timing");
    int l2_bytes = 0;
    KEEL_RETURN_IF_ERROR(op.FromCuda(
        cudaDeviceGetAttribute(&l2_bytes, cudaDevAttrL2CacheSize, op.device().ordinal()),
        "reading the cache's size"));
    KEEL_ASSIGN_OR_RETURN(filler_,
                          Buffer::Allocate(op.device(), DType::kU8, {int64_t{3} * l2_bytes}));
    KEEL_RETURN_IF_ERROR(op.Zero(filler_.view().data, filler_.view().size()));
    for (cudaEvent_t& event : events_)
      KEEL_RETURN_IF_ERROR(
          op.FromCuda(cudaEventCreateWithFlags(&event, cudaEventDefault), "creating an event"));
    if (capturable) KEEL_RETURN_IF_ERROR(Capture(op, 1, once_));
    KEEL_RETURN_IF_ERROR(Time(once_, 1, false).status());
    KEEL_ASSIGN_OR_RETURN(const double seconds, Time(once_, 1, false));
    // A sample lasts about a millisecond, against the events' resolution of half a microsecond.
    runs_ = static_cast<int>(std::clamp(1e-3 / std::max(seconds, 1e-6), 1.0, 50.0));
    if (capturable) KEEL_RETURN_IF_ERROR(Capture(op, runs_, batch_));
    // Long enough for the clocks to rise.
    for (double spent = 0; spent < 0.02;) {
      KEEL_ASSIGN_OR_RETURN(const double each, Warm());
      spent += std::max(each * runs_, 1e-4);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<double> Warm() override { return Time(batch_, runs_, false); }
  absl::StatusOr<double> Cold() override { return Time(once_, 1, true); }

 private:
  absl::Status Repeat(int runs) {
    for (int i = 0; i < runs; ++i) KEEL_RETURN_IF_ERROR(work_());
    return absl::OkStatus();
  }

  absl::Status Capture(Operation& op, int runs, cudaGraphExec_t& executable) {
    // Thread-local, because other threads may be timing other GPUs.
    KEEL_RETURN_IF_ERROR(op.FromCuda(
        cudaStreamBeginCapture(context_.stream(), cudaStreamCaptureModeThreadLocal), "capturing"));
    absl::Status status = Repeat(runs);
    cudaGraph_t graph = nullptr;
    status.Update(op.FromCuda(cudaStreamEndCapture(context_.stream(), &graph), "capturing"));
    if (status.ok())
      status = op.FromCuda(cudaGraphInstantiate(&executable, graph, 0), "instantiating a graph");
    if (graph != nullptr) cudaGraphDestroy(graph);
    return status;
  }

  absl::StatusOr<double> Time(cudaGraphExec_t graph, int runs, bool flush) {
    Operation op(context_, "timing");
    // Either way the GPU is still busy when the timed launch arrives, and does not wait for the
    // host.
    if (!flush && graph != nullptr) {
      KEEL_RETURN_IF_ERROR(
          op.FromCuda(cudaGraphLaunch(graph, context_.stream()), "launching a graph"));
    } else if (flush) {
      // By reading: writing would leave dirty lines for the timed work to write back.
      KEEL_RETURN_IF_ERROR(op.Launch(GetCeilingKernel(Ceiling::kRead),
                                     {int64_t{8} * op.limits().multiprocessors, kCeilingThreads},
                                     filler_.view().as<float>(), filler_.view().size() / 16));
    }
    KEEL_RETURN_IF_ERROR(
        op.FromCuda(cudaEventRecord(events_[0], context_.stream()), "recording an event"));
    KEEL_RETURN_IF_ERROR(graph != nullptr ? op.FromCuda(cudaGraphLaunch(graph, context_.stream()),
                                                        "launching a graph")
                                          : Repeat(runs));
    KEEL_RETURN_IF_ERROR(
        op.FromCuda(cudaEventRecord(events_[1], context_.stream()), "recording an event"));
    KEEL_RETURN_IF_ERROR(context_.Synchronize());
    float milliseconds = 0;
    KEEL_RETURN_IF_ERROR(op.FromCuda(cudaEventElapsedTime(&milliseconds, events_[0], events_[1]),
                                     "reading the events"));
    return milliseconds * 1e-3 / runs;
  }

  Context& context_;
  Work work_;
  Buffer filler_;
  cudaEvent_t events_[2] = {};
  cudaGraphExec_t once_ = nullptr, batch_ = nullptr;
  int runs_ = 1;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Stopwatch>> StartGpuStopwatch(Context& context, Work work,
                                                             bool capturable) {
  auto stopwatch = std::make_unique<GpuStopwatch>(context, std::move(work));
  KEEL_RETURN_IF_ERROR(stopwatch->Prepare(capturable));
  return stopwatch;
}

}  // namespace keel::benchmarks
