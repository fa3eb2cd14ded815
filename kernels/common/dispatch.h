// How every family reaches its back ends. A function is declared once with each tag, and defined
// in the family's cpu/ and cuda/:
//
//   return Dispatch(op, [&](auto backend) { return Softmax(backend, op, problem); });

#ifndef KEEL_KERNELS_COMMON_DISPATCH_H_
#define KEEL_KERNELS_COMMON_DISPATCH_H_

#include "guards/host_device.h"
#include "guards/operation.h"

namespace keel::internal {

struct OnCpu {};
struct OnCuda {};

// A CPU-only build never names the CUDA functions, and so need not link them.
template <typename Function>
auto Dispatch(const Operation& op, Function function) {
  if constexpr (kCudaBuild) {
    if (op.device().is_cuda()) return function(OnCuda{});
  }
  return function(OnCpu{});
}

}  // namespace keel::internal

#endif  // KEEL_KERNELS_COMMON_DISPATCH_H_
