#include "guards/device_guard.h"

#include "guards/internal/cuda/platform.h"
#include "guards/inventory.h"
#include "guards/status_macros.h"

namespace keel {

absl::StatusOr<DeviceGuard> DeviceGuard::Enter(Device device) {
  if (!device.is_cuda()) return DeviceGuard(false);
  KEEL_RETURN_IF_ERROR(CheckVisible(device));
  KEEL_RETURN_IF_ERROR(internal::PushGpu(device.ordinal()));
  return DeviceGuard(true);
}

DeviceGuard::~DeviceGuard() {
  if (pushed_) internal::PopGpu();
}

}  // namespace keel
