// What the losses with their classes split between ranks share.

#ifndef KEEL_DISTRIBUTED_CLASSES_H_
#define KEEL_DISTRIBUTED_CLASSES_H_

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "distributed/call.h"
#include "kernels/cross_entropy/cross_entropy.h"

namespace keel::internal {

// A clause of a proposal's terms.
std::string Describe(const CrossEntropyOptions& options);

// Plans the exchange of a hash of the labels and class weights. Returns where all ranks' will be.
absl::StatusOr<TensorView> ShareLabels(Member& member, Operation& op, int ranks,
                                       const TensorView& labels, const TensorView& weight);

// Records a fault unless those are equal.
absl::Status CheckSameLabels(Operation& op, const TensorView& hashes);

}  // namespace keel::internal

#endif  // KEEL_DISTRIBUTED_CLASSES_H_
