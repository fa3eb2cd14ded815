#include "guards/context.h"

#include <span>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/strings/str_cat.h"
#include "guards/device_guard.h"
#include "guards/internal/context_state.h"
#include "guards/internal/host_allocator.h"
#include "guards/status_macros.h"

namespace keel {
namespace internal {

ContextState::~ContextState() {
  if (gpu != nullptr && gpu->forked()) {
    // A forked child cannot use CUDA, even to clean up.
    [[maybe_unused]] const GpuQueue* const abandoned = gpu.release();
    std::construct_at(&cublas);  // Forgets the handle.
    return;
  }
  const absl::StatusOr<DeviceGuard> guard = DeviceGuard::Enter(gpu ? device : Device::Cpu());
  for (absl::Status status; absl::IsOutOfRange(status = ReadFault(FaultWait::kStream));) {
    ABSL_LOG(ERROR) << "a context was destroyed with a fault that nobody read: "
                    << status.message();
  }
  cublas.reset();
  gpu.reset();
}

absl::Status ContextState::ReadFault(FaultWait wait) {
  if (gpu != nullptr) {
    if (wait == FaultWait::kNone && !gpu->may_have_fault()) return absl::OkStatus();
    KEEL_ASSIGN_OR_RETURN(const DeviceGuard guard, DeviceGuard::Enter(device));
    KEEL_RETURN_IF_ERROR(gpu->TakeFaults(wait, records));
  }
  if (records[0].call == 0) return absl::OkStatus();
  last_faults.clear();
  for (FaultRecord& record : records) {
    if (record.call != 0) last_faults.push_back(DecodeFault(std::exchange(record, {}), device));
  }
  Fault& first = last_fault.emplace(last_faults[0]);
  for (const Fault& other : std::span(last_faults).subspan(1)) {
    (other.site.first_call == first.site.first_call ? first.elsewhere : first.later) += other.count;
    first.later += other.later;
  }
  return {
      first.site.kind->invalid ? absl::StatusCode::kInvalidArgument : absl::StatusCode::kOutOfRange,
      first.Message()};
}

}  // namespace internal

absl::StatusOr<Context> Context::Create(Device device, const ContextOptions& options) {
  if (options.threads < 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("threads is ", options.threads, "; expected a count, or 0 for one per CPU."));
  }
  auto state = std::make_unique<internal::ContextState>();
  state->device = device;
  state->own_allocator = options.allocator;
  state->multiply = options.multiply;
  if (device.is_cuda()) {
    KEEL_ASSIGN_OR_RETURN(const DeviceGuard guard, DeviceGuard::Enter(device));
    KEEL_ASSIGN_OR_RETURN(state->gpu, internal::CreateGpuQueue(device.ordinal(), options.stream));
  } else {
    if (options.stream.value_or(nullptr) != nullptr) {
      return absl::InvalidArgumentError("a stream was given for cpu, which has none.");
    }
    state->cancelled = options.cancelled;
    state->pool = std::make_unique<ThreadPool>(options.threads, options.borrow_threads);
    if (!options.allocator) state->own_allocator = std::make_shared<internal::HostAllocator>();
  }
  state->allocator = state->own_allocator ? state->own_allocator.get() : state->gpu.get();
  return Context(std::move(state));
}

Context::Context(std::unique_ptr<internal::ContextState> state) : state_(std::move(state)) {}
Context::Context(Context&&) noexcept = default;
Context& Context::operator=(Context&&) noexcept = default;
Context::~Context() = default;

Device Context::device() const { return state_->device; }
Stream Context::stream() const { return state_->gpu ? state_->gpu->stream() : nullptr; }
int Context::threads() const { return state_->pool ? state_->pool->threads() : 0; }
absl::Status Context::Synchronize() { return state_->ReadFault(internal::FaultWait::kStream); }
absl::Status Context::SynchronizeDevice() {
  return state_->ReadFault(internal::FaultWait::kDevice);
}
absl::Status Context::Poll() { return state_->ReadFault(internal::FaultWait::kNone); }
bool Context::may_have_fault() const {
  return state_->gpu ? state_->gpu->may_have_fault() : state_->records[0].call != 0;
}
const std::optional<Fault>& Context::last_fault() const { return state_->last_fault; }
const std::vector<Fault>& Context::last_faults() const { return state_->last_faults; }
int64_t Context::peak_workspace_bytes() const { return state_->peak_workspace_bytes; }

FaultPolicy Context::SetFaultPolicy(const FaultPolicy& policy) {
  return std::exchange(state_->policy, policy);
}

}  // namespace keel
