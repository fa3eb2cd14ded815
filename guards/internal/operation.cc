#include "guards/operation.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <ctime>
#include <thread>

#include "absl/strings/cord.h"
#include "absl/strings/str_join.h"
#include "guards/internal/context_state.h"
#include "guards/status_macros.h"

namespace keel {
namespace {

bool SameElements(const TensorView& a, const TensorView& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.shape != b.shape) return false;
  for (int i = 0; i < a.rank(); ++i) {
    if (a.shape[i] > 1 && a.strides[i] != b.strides[i]) return false;
  }
  return true;
}

// To a few milliseconds, for a few nanoseconds.
int64_t CoarseMilliseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
}

constexpr char kCause[] = "keel/cause";

}  // namespace

bool IsWrongDType(const absl::Status& status) { return status.GetPayload(kCause).has_value(); }

absl::Status MarkWrongDType(absl::Status status) {
  status.SetPayload(kCause, absl::Cord("dtype"));
  return status;
}

Operation::Operation(Context& context, const char* name)
    : context_(context),
      name_(name),
      guard_(DeviceGuard::Enter(context.device())),
      workspace_(context, Device::Cpu()) {
  internal::PushTraceRange(name);
}

Operation::~Operation() { internal::PopTraceRange(); }

ThreadPool& Operation::pool() const { return *context_.state().pool; }
const GpuLimits& Operation::limits() const { return context_.state().gpu->limits(); }

absl::Status Operation::Annotate(const absl::Status& status) const {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(name_, " on ", device(), ": ", status.message())};
}

absl::Status Operation::FromCuda(int error, std::string_view what) const {
  return Annotate(internal::CudaStatus(error, what));
}

absl::Status Operation::CheckPlacement(const Argument& argument) const {
  const auto& [name, view, may_be] = argument;
  if (view.shape.size() != view.strides.size() || DenseBytes(view.dtype, view.shape) < 0) {
    return Invalid(name, " has shape ", ToString(view.shape), " and strides ",
                   ToString(view.strides), ", which is not a tensor.");
  }
  if (view.device != device()) {
    return Invalid(name, " is on ", view.device, "; expected ", device(),
                   ". Copy it there, or use a context for ", view.device, ".");
  }
  if (view.size() == 0) return absl::OkStatus();
  if (view.data == nullptr)
    return Invalid(name, " has ", view.size(), " elements and a null pointer.");
  if (reinterpret_cast<uintptr_t>(view.data) % SizeOf(view.dtype) != 0) {
    return Invalid(name, " is not aligned to its ", SizeOf(view.dtype), "-byte elements.");
  }
  const absl::StatusOr<std::optional<Device>> home = internal::Locate(view.data);
  KEEL_RETURN_IF_ERROR(Annotate(home.status()));
  const Device actual = home->value_or(device());
  if (actual == device()) return absl::OkStatus();
  // Memory that a graph allocates is unknown to the driver while the graph is being captured.
  if (!actual.is_cuda() && context_.state().gpu->capturing()) return absl::OkStatus();
  return Invalid(name, " claims to be on ", view.device, ", but its pointer is ",
                 actual.is_cuda() ? "memory of " + actual.ToString() : "host memory", ".");
}

absl::Status Operation::Check(std::initializer_list<Argument> inputs,
                              std::initializer_list<Argument> outputs) const {
  KEEL_RETURN_IF_ERROR(Annotate(guard_.status()));
  for (const Argument& input : inputs) {
    if (input.view.present()) KEEL_RETURN_IF_ERROR(CheckPlacement(input));
  }
  for (const Argument& output : outputs) {
    if (!output.view.present()) continue;
    KEEL_RETURN_IF_ERROR(CheckPlacement(output));
    if (MayOverlapItself(output.view)) {
      return Invalid(output.name, " has strides ", ToString(output.view.strides), " for shape ",
                     ToString(output.view.shape), ", so its elements share memory.");
    }
    for (const Argument& input : inputs) {
      if (!input.view.present()) continue;
      if (output.may_be == &input.view && SameElements(output.view, input.view)) continue;
      if (MayOverlap(output.view, input.view)) {
        return Invalid(output.name, " overlaps ", input.name, "; give it memory of its own.");
      }
    }
    for (const Argument* other = outputs.begin(); other != &output; ++other) {
      if (MayOverlap(output.view, other->view)) {
        return Invalid(output.name, " overlaps ", other->name, "; give it memory of its own.");
      }
    }
  }
  return absl::OkStatus();
}

absl::Status Operation::Expect(const Argument& argument,
                               std::initializer_list<DType> dtypes) const {
  if (!argument.view.present()) return Invalid(argument.name, " is missing.");
  if (std::ranges::count(dtypes, argument.view.dtype) > 0) return absl::OkStatus();
  std::vector<const char*> names;
  for (DType dtype : dtypes) {
    if (std::ranges::count(names, Name(dtype)) == 0) names.push_back(Name(dtype));
  }
  return MarkWrongDType(Invalid(argument.name, " has dtype ", Name(argument.view.dtype),
                                "; expected ", absl::StrJoin(names, " or "), "."));
}

absl::Status Operation::Expect(const Argument& argument, std::initializer_list<DType> dtypes,
                               const Dims& shape) const {
  KEEL_RETURN_IF_ERROR(Expect(argument, dtypes));
  if (std::ranges::equal(argument.view.shape, shape,
                         [](int64_t got, int64_t want) { return want < 0 || got == want; })) {
    return absl::OkStatus();
  }
  const auto extent = [](std::string* out, int64_t want) {
    absl::StrAppend(out, want < 0 ? "*" : absl::StrCat(want));
  };
  return Invalid(argument.name, " has shape ", ToString(argument.view.shape), "; expected [",
                 absl::StrJoin(shape, ", ", extent), "].");
}

absl::Status Operation::ExpectIfGiven(const Argument& argument, std::initializer_list<DType> dtypes,
                                      const Dims& shape) const {
  return argument.view.present() ? Expect(argument, dtypes, shape) : absl::OkStatus();
}

absl::StatusOr<TensorView> Operation::Scratch(DType dtype, const Dims& shape) {
  KEEL_RETURN_IF_ERROR(Annotate(guard_.status()));
  absl::StatusOr<TensorView> view = workspace_.Allocate(dtype, shape);
  return view.ok() ? view : Annotate(view.status());
}

absl::Status Operation::ForRanges(int64_t size, int64_t grain,
                                  absl::FunctionRef<void(int64_t, int64_t, int)> body) {
  constexpr int64_t kPollMilliseconds = 50;
  const std::function<bool()>& cancelled = context_.state().cancelled;
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<bool> stopped = false;
  pool().RunRanges(size, grain, [&](int64_t begin, int64_t end, int worker) {
    if (stopped.load(std::memory_order_relaxed)) return;
    body(begin, end, worker);
    if (!cancelled || std::this_thread::get_id() != caller) return;
    if (const int64_t now = CoarseMilliseconds(); now >= next_poll_ms_) {
      // The first piece only starts the clock, so that a short call never asks.
      if (std::exchange(next_poll_ms_, now + kPollMilliseconds) != 0) stopped = cancelled();
    }
  });
  return stopped ? Annotate(absl::CancelledError("the call was cancelled.")) : absl::OkStatus();
}

absl::Status Operation::Zero(void* pointer, int64_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  if (device().is_cuda()) {
    KEEL_RETURN_IF_ERROR(RequireGpu());
    return Annotate(context_.state().gpu->Zero(pointer, bytes));
  }
  return ForRanges(bytes, 2 << 20, [&](int64_t begin, int64_t end, int) {
    std::memset(static_cast<char*>(pointer) + begin, 0, end - begin);
  });
}

absl::Status Operation::Read(void* host, const void* pointer, int64_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  if (!device().is_cuda()) {
    std::memcpy(host, pointer, bytes);
    return absl::OkStatus();
  }
  KEEL_RETURN_IF_ERROR(RequireGpu());
  internal::GpuQueue& gpu = *context_.state().gpu;
  KEEL_RETURN_IF_ERROR(Annotate(gpu.Wait()));  // Refuses during capture, before a copy is queued.
  KEEL_RETURN_IF_ERROR(Annotate(gpu.CopyBytes(host, pointer, bytes)));
  return Annotate(gpu.Wait());
}

FaultSink Operation::Faults(const FaultSite& site) {
  internal::ContextState& state = context_.state();
  FaultSink sink = state.gpu ? state.gpu->fault_sink()
                             : FaultSink{.record = state.records.data(),
                                         .raised = &state.raised,
                                         .records = kFaultRecords};
  sink.call = ++state.calls;
  sink.site = site;
  sink.site.operation = name_;
  sink.site.rank = state.policy.rank;
  sink.site.first_row = state.policy.first_row;
  sink.site.tag = state.policy.tag;
  sink.site.skips = state.policy.skip;
  sink.site.first_call = first_call_ = first_call_ != 0 ? first_call_ : sink.call;
  return state.policy.muted ? sink.Muted() : sink;
}

absl::Status Operation::RequireGpu() const {
  if (!device().is_cuda()) return Invalid("a CUDA kernel needs a context for a GPU.");
  return Annotate(guard_.status());
}

absl::Status Operation::LaunchErased(const void* kernel, const LaunchConfig& config,
                                     void** arguments) {
  KEEL_RETURN_IF_ERROR(RequireGpu());
  if (config.blocks == 0) return absl::OkStatus();
  return Annotate(context_.state().gpu->Launch(kernel, config, arguments));
}

absl::StatusOr<int> Operation::ArchitectureErased(const void* kernel) {
  KEEL_RETURN_IF_ERROR(RequireGpu());
  const absl::StatusOr<int> architecture = context_.state().gpu->KernelArchitecture(kernel);
  return architecture.ok() ? architecture : Annotate(architecture.status());
}

}  // namespace keel
