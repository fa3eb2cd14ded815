// The two back ends. Both take a Problem whose operands have the layout that `inner` says.

#ifndef KEEL_KERNELS_CROSS_ENTROPY_INTERNAL_BACKENDS_H_
#define KEEL_KERNELS_CROSS_ENTROPY_INTERNAL_BACKENDS_H_

#include "absl/status/status.h"
#include "guards/operation.h"
#include "kernels/common/dispatch.h"
#include "kernels/cross_entropy/internal/problem.h"

namespace keel::internal::cross_entropy {

absl::Status Softmax(OnCpu, Operation& op, Problem problem);
absl::Status Softmax(OnCuda, Operation& op, Problem problem);

// These write only the gradient's non-zero elements.
absl::Status Nll(OnCpu, Operation& op, Problem problem);
absl::Status Nll(OnCuda, Operation& op, Problem problem);

}  // namespace keel::internal::cross_entropy

#endif  // KEEL_KERNELS_CROSS_ENTROPY_INTERNAL_BACKENDS_H_
