// The driver's calls. Their error codes have the same numbers as the runtime's.

#include <cuda.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "tests/sim/ptx/program.h"
#include "tests/sim/runtime/machine.h"

using namespace keel::sim;  // NOLINT(google-build-using-namespace): these must be global.

namespace {

cudaError_t DeviceGet(int* device, int ordinal) {
  return DriverCall("cuDeviceGet", [&](Machine& m) { *device = m.gpu(ordinal).primary.gpu; });
}

cudaError_t RetainPrimary(CUctx_st** context, int device) {
  return DriverCall("cuDevicePrimaryCtxRetain", [&](Machine& m) { *context = m.Activate(device); });
}

cudaError_t PrimaryState(int device, unsigned* /*flags*/, int* active) {
  return DriverCall("cuDevicePrimaryCtxGetState",
                    [&](Machine& m) { *active = m.gpu(device).active; });
}

cudaError_t PushCurrent(CUctx_st* context) {
  return DriverCall("cuCtxPushCurrent",
                    [&](Machine&) { ThisThread().contexts.push_back(context); });
}

cudaError_t PopCurrent(CUctx_st** context) {
  const auto pop = [&](Machine&) {
    Require(!ThisThread().contexts.empty(), cudaErrorDeviceUninitialized);
    *context = ThisThread().contexts.back();
    ThisThread().contexts.pop_back();
  };
  return DriverCall("cuCtxPopCurrent", pop, CallKind::kRelease);
}

cudaError_t ContextDevice(int* device) {
  return DriverCall("cuCtxGetDevice", [&](Machine&) {
    Require(!ThisThread().contexts.empty(), cudaErrorDeviceUninitialized);
    *device = ThisThread().contexts.back()->gpu;
  });
}

cudaError_t StreamContext(cudaStream_t stream, CUctx_st** context) {
  return DriverCall("cuStreamGetCtx", [&](Machine& m) { *context = m.Stream(stream).context; });
}

// An unknown pointer is no error here: its attributes are zero.
cudaError_t PointerAttributes(unsigned count, const CUpointer_attribute* names, void** values,
                              uint64_t address) {
  return DriverCall("cuPointerGetAttributes", [&](Machine& m) {
    const Allocation* allocation = m.memory.Find(address);
    for (unsigned i = 0; i < count; ++i) {
      int& value = *static_cast<int*>(values[i]) = 0;
      if (allocation == nullptr || names[i] == CU_POINTER_ATTRIBUTE_IS_MANAGED) continue;
      if (names[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
        value = std::max(allocation->gpu, 0);
      } else if (names[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
        value = allocation->gpu < 0 ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
      } else {
        Unsupported(absl::StrCat("pointer attribute ", names[i]));
      }
    }
  });
}

// The simulated driver logs nothing, so a callback for its log is never due.
cudaError_t IgnoreLogCallback() { return cudaSuccess; }

}  // namespace

extern "C" {

// PyTorch looks these two up in libcuda.so.1.
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return static_cast<CUresult>(PrimaryState(device, flags, active));
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = ThisThread().contexts.empty() ? nullptr : ThisThread().contexts.back();
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  return RuntimeCall(__func__, [&](Machine&) {
    const std::map<std::string_view, void*> functions = {
        {"cuDeviceGet", reinterpret_cast<void*>(DeviceGet)},
        {"cuDevicePrimaryCtxRetain", reinterpret_cast<void*>(RetainPrimary)},
        {"cuDevicePrimaryCtxGetState", reinterpret_cast<void*>(PrimaryState)},
        {"cuCtxPushCurrent", reinterpret_cast<void*>(PushCurrent)},
        {"cuCtxPopCurrent", reinterpret_cast<void*>(PopCurrent)},
        {"cuCtxGetDevice", reinterpret_cast<void*>(ContextDevice)},
        {"cuLogsRegisterCallback", reinterpret_cast<void*>(IgnoreLogCallback)},
        {"cuLogsUnregisterCallback", reinterpret_cast<void*>(IgnoreLogCallback)},
        {"cuStreamGetCtx", reinterpret_cast<void*>(StreamContext)},
        {"cuPointerGetAttributes", reinterpret_cast<void*>(PointerAttributes)}};
    // PyTorch asks for dozens that it never calls.
    void (*const unknown)() = [] { Unsupported("that driver call"); };
    *function = functions.contains(name) ? functions.at(name) : reinterpret_cast<void*>(unknown);
    if (result != nullptr) *result = cudaDriverEntryPointSuccess;
  });
}

}  // extern "C"
