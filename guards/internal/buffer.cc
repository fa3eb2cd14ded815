#include "guards/buffer.h"

#include <cstdlib>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "guards/device_guard.h"
#include "guards/internal/cuda/platform.h"
#include "guards/internal/host_allocator.h"
#include "guards/status_macros.h"

namespace keel {

absl::StatusOr<Buffer> Buffer::Allocate(Device device, DType dtype, const Dims& shape) {
  const int64_t bytes = DenseBytes(dtype, shape);
  if (bytes < 0 || dtype == DType::kNone) {
    return absl::InvalidArgumentError(absl::StrCat("no buffer can have dtype ", Name(dtype),
                                                   " and shape ", ToString(shape), "."));
  }
  KEEL_ASSIGN_OR_RETURN(const DeviceGuard guard, DeviceGuard::Enter(device));
  Buffer buffer;
  buffer.view_ = TensorView(nullptr, dtype, shape, device);
  if (bytes > 0) {
    KEEL_ASSIGN_OR_RETURN(buffer.view_.data, device.is_cuda() ? internal::AllocateGpu(bytes, device)
                                                              : internal::AllocateHost(bytes));
  }
  return buffer;
}

Buffer::~Buffer() {
  if (view_.data == nullptr) return;
  if (!view_.device.is_cuda()) {
    std::free(view_.data);
  } else if (const auto guard = DeviceGuard::Enter(view_.device); guard.ok()) {
    internal::FreeGpu(view_.data);
  }
}

}  // namespace keel
