#include "guards/workspace.h"

#include <algorithm>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "guards/device_guard.h"
#include "guards/internal/context_state.h"
#include "guards/status_macros.h"

namespace keel {

Workspace::~Workspace() {
  if (blocks_.empty()) return;
  // The memory goes back even if the GPU cannot be selected.
  const absl::StatusOr<DeviceGuard> guard = DeviceGuard::Enter(to_select_);
  internal::ContextState& state = context_.state();
  for (const auto& [pointer, bytes] : blocks_) {
    state.allocator->Deallocate(pointer, bytes, context_.stream());
    state.workspace_bytes -= bytes;
  }
}

absl::StatusOr<TensorView> Workspace::Allocate(DType dtype, const Dims& shape) {
  const int64_t bytes = DenseBytes(dtype, shape);
  if (bytes < 0) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a workspace of shape ", ToString(shape), " does not fit in memory."));
  }
  TensorView view(nullptr, dtype, shape, context_.device());
  if (bytes == 0) return view;
  KEEL_ASSIGN_OR_RETURN(const DeviceGuard guard, DeviceGuard::Enter(to_select_));
  internal::ContextState& state = context_.state();
  KEEL_ASSIGN_OR_RETURN(view.data, state.allocator->Allocate(bytes, context_.stream()));
  blocks_.emplace_back(view.data, bytes);
  state.workspace_bytes += bytes;
  state.peak_workspace_bytes = std::max(state.peak_workspace_bytes, state.workspace_bytes);
  return view;
}

}  // namespace keel
