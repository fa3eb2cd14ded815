// How ranks find out, without waiting, that tensors which should be the same on all are not.

#ifndef KEEL_KERNELS_CHECKS_INTERNAL_FINGERPRINT_H_
#define KEEL_KERNELS_CHECKS_INTERNAL_FINGERPRINT_H_

#include <cstdint>
#include <initializer_list>

#include "absl/status/status.h"
#include "guards/operation.h"

namespace keel::internal {

// Writes a 64-bit hash of the tensors' values and places to `hash`, on the device. It does not
// depend on their strides, nor on the width of their integers or 16-bit floats.
absl::Status Fingerprint(Operation& op, std::initializer_list<TensorView> tensors, int64_t* hash);

// Records a fault of `kind` at each of `count` hashes that differs from the first.
absl::Status CheckAllEqual(Operation& op, const int64_t* hashes, int64_t count,
                           const FaultKind& kind);

}  // namespace keel::internal

#endif  // KEEL_KERNELS_CHECKS_INTERNAL_FINGERPRINT_H_
