// Workloads of the user's own tensors.

#ifndef KEEL_BENCHMARKS_WORKLOADS_USER_FILES_H_
#define KEEL_BENCHMARKS_WORKLOADS_USER_FILES_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "benchmarks/workloads/workload.h"

namespace keel::benchmarks {

// Paths of .npy files, and the patch size as "9" or "1,33". Empty if not given.
struct UserFiles {
  std::string logits, labels, input1, input2, patch, embeddings;
};

// None if no file was given.
absl::StatusOr<std::vector<Workload>> UserWorkloads(const UserFiles& files);

}  // namespace keel::benchmarks

#endif  // KEEL_BENCHMARKS_WORKLOADS_USER_FILES_H_
