#include "guards/internal/nvml.h"

#include <dlfcn.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"

namespace keel::internal {
namespace {

// nvmlDevice_t. The toolkit has no nvml.h, and these few signatures are part of NVML's stable ABI.
using Handle = void*;

void* Symbol(const char* name) {
  // A copy that the process already has comes first.
  if (void* symbol = dlsym(RTLD_DEFAULT, name)) return symbol;
  static void* const library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  return library == nullptr ? nullptr : dlsym(library, name);
}

// True on NVML_SUCCESS.
template <typename... Args>
bool Call(const char* name, Args... args) {
  auto* function = reinterpret_cast<int (*)(Args...)>(Symbol(name));
  return function != nullptr && function(args...) == 0;
}

// The handle of the physical GPU with that UUID, or of the one that holds that MIG instance.
Handle Find(const std::string& uuid) {
  static const bool started = Call("nvmlInit_v2");
  Handle handle = nullptr;
  if (!started || !Call("nvmlDeviceGetHandleByUUID", uuid.c_str(), &handle)) return nullptr;
  if (uuid.starts_with("MIG-") &&
      !Call("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", handle, &handle)) {
    return nullptr;
  }
  return handle;
}

}  // namespace

void IdentifyWithNvml(GpuInfo& gpu) {
  for (const char* prefix : {"GPU-", "MIG-"}) {
    const std::string uuid = prefix + gpu.uuid.substr(4);
    unsigned index = 0;
    if (Handle handle = Find(uuid);
        handle != nullptr && Call("nvmlDeviceGetIndex", handle, &index)) {
      gpu.uuid = uuid;
      gpu.smi_index = static_cast<int>(index);
      return;
    }
  }
}

std::string NvmlThrottleReasons(const GpuInfo& gpu) {
  // Bits 0 and 1 (idle, and clocks that the user set) are not throttling.
  static constexpr std::pair<uint64_t, const char*> kReasons[] = {
      {0x4, "power cap"}, {0x8, "hardware slowdown"}, {0x60, "temperature"}, {0x80, "power brake"}};
  uint64_t bits = 0;
  Handle handle = Find(gpu.uuid);
  if (handle == nullptr || !(Call("nvmlDeviceGetCurrentClocksEventReasons", handle, &bits) ||
                             Call("nvmlDeviceGetCurrentClocksThrottleReasons", handle, &bits))) {
    return "";
  }
  std::vector<const char*> names;
  for (const auto& [mask, name] : kReasons) {
    if ((bits & mask) != 0) names.push_back(name);
  }
  return absl::StrJoin(names, ", ");
}

}  // namespace keel::internal
