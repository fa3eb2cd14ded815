#include "guards/copy.h"

#include <cstring>

#include "guards/internal/context_state.h"
#include "guards/operation.h"
#include "guards/status_macros.h"

namespace keel {
namespace {

int64_t Bytes(const TensorView& view) { return DenseBytes(view.dtype, view.shape); }

absl::Status CheckDense(const Operation& op, const Argument& argument) {
  KEEL_RETURN_IF_ERROR(op.Check({argument}, {}));
  if (!argument.view.present()) return op.Invalid(argument.name, " is missing.");
  if (argument.view.dense()) return absl::OkStatus();
  return op.Invalid(argument.name, " has strides ", ToString(argument.view.strides), "; expected ",
                    ToString(DenseStrides(argument.view.shape)), ", a dense tensor.");
}

// Makes later work on `waiter` wait for the work queued so far on `first`.
absl::Status Order(Context& first, Context& waiter) {
  if (&first == &waiter) return absl::OkStatus();
  {
    KEEL_ASSIGN_OR_RETURN(const DeviceGuard guard, DeviceGuard::Enter(first.device()));
    KEEL_RETURN_IF_ERROR(first.state().gpu->Mark());
  }
  KEEL_ASSIGN_OR_RETURN(const DeviceGuard guard, DeviceGuard::Enter(waiter.device()));
  return waiter.state().gpu->AwaitMark(*first.state().gpu);
}

}  // namespace

absl::Status Copy(Context& to_context, const TensorView& to, Context& from_context,
                  const TensorView& from) {
  KEEL_RETURN_IF_ERROR(CheckDense(Operation(from_context, "copy"), {"from", from}));
  Operation op(to_context, "copy");
  KEEL_RETURN_IF_ERROR(CheckDense(op, {"to", to}));
  KEEL_RETURN_IF_ERROR(op.Expect({"to", to}, {from.dtype}, from.shape));
  if (MayOverlap(to, from)) return op.Invalid("to overlaps from; give it memory of its own.");
  if (to.size() == 0) return absl::OkStatus();
  if (!from.device.is_cuda()) return Upload(to_context, to, from.data);
  if (!to.device.is_cuda()) return Download(from_context, to.data, from);
  if (to_context.state().gpu->capturing()) {
    KEEL_ASSIGN_OR_RETURN(const DeviceGuard guard, DeviceGuard::Enter(from.device));
    if (!from_context.state().gpu->capturing()) {
      return op.Annotate(absl::FailedPreconditionError(
          "the destination's stream is being captured and the source's is not, so the graph cannot "
          "wait for it. Capture from the source's stream."));
    }
  }
  KEEL_RETURN_IF_ERROR(op.Annotate(Order(from_context, to_context)));
  KEEL_RETURN_IF_ERROR(op.Annotate(
      to_context.state().gpu->CopyFromGpu(to.data, from.data, from.device.ordinal(), Bytes(to))));
  return op.Annotate(Order(to_context, from_context));
}

absl::Status Upload(Context& context, const TensorView& to, const void* host) {
  const Operation op(context, "upload");
  KEEL_RETURN_IF_ERROR(CheckDense(op, {"to", to}));
  if (to.size() == 0) return absl::OkStatus();
  if (host == nullptr) return op.Invalid("the host pointer is null.");
  if (!to.device.is_cuda()) {
    std::memmove(to.data, host, Bytes(to));
    return absl::OkStatus();
  }
  internal::GpuQueue& gpu = *context.state().gpu;
  if (!gpu.capturing()) KEEL_RETURN_IF_ERROR(op.Annotate(gpu.CopyBytes(to.data, host, Bytes(to))));
  return op.Annotate(gpu.Wait());  // During capture, this is the refusal.
}

absl::Status Download(Context& context, void* host, const TensorView& from) {
  Operation op(context, "download");
  KEEL_RETURN_IF_ERROR(CheckDense(op, {"from", from}));
  if (host == nullptr && from.size() > 0) return op.Invalid("the host pointer is null.");
  return op.Read(host, from.data, Bytes(from));
}

}  // namespace keel
