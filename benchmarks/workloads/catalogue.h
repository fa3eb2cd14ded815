// The workloads: the shapes that Keel is tuned for, or the user's own tensors.

#ifndef KEEL_BENCHMARKS_WORKLOADS_CATALOGUE_H_
#define KEEL_BENCHMARKS_WORKLOADS_CATALOGUE_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "benchmarks/workloads/workload.h"

namespace keel::benchmarks {

// The headlines first. With `quick`, a few small shapes of each family.
std::vector<Workload> StandardWorkloads(bool quick);
// Whether it is one of those that the kernels are tuned for first.
bool IsHeadline(const Workload& workload);

// Paths of .npy files, and the patch size as "9" or "1,33". Empty if not given.
struct UserFiles {
  std::string logits, labels, input1, input2, patch, embeddings;
};

// None if no file was given.
absl::StatusOr<std::vector<Workload>> UserWorkloads(const UserFiles& files);

enum class Pass : uint8_t { kForward, kBackward, kBoth };

// These take [rows, ...] inputs, and give the loss and then the gradient.
Workload CrossEntropyWorkload(DType dtype, const Dims& shape, int64_t copies, Pass pass);
Workload PairLossWorkload(DType dtype, int64_t rows, int64_t width, bool triplet, bool gradient);
// Its inputs are the matrix (or backward, the upstream gradient), rows and cols.
Workload GatherWorkload(DType dtype, int64_t side, int64_t pairs, bool backward);

}  // namespace keel::benchmarks

#endif  // KEEL_BENCHMARKS_WORKLOADS_CATALOGUE_H_
