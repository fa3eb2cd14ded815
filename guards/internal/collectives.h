// What a Group needs from a communication library. nccl.h has one implementation, and the Python
// binding another, over torch.distributed.

#ifndef KEEL_GUARDS_INTERNAL_COLLECTIVES_H_
#define KEEL_GUARDS_INTERNAL_COLLECTIVES_H_

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "guards/shard_layout.h"
#include "guards/tensor_view.h"

namespace keel::internal {

// One rank's part in an exchange. Tensors are dense; a rank that only sends or receives leaves the
// other absent. Reductions add.
struct Transfer {
  enum class Kind : uint8_t {
    kAllGather,
    kAllReduce,
    // For uneven shards. The whole is the root's, or with a root of -1 every rank's.
    kGatherRows,   // From a shard to the whole, which already holds its own rank's rows.
    kScatterRows,  // From the root's whole to the other ranks' shards.
    kSumRows,      // From all ranks' wholes to each one's shard.
  };

  Kind kind;
  int member;  // Among the ranks of this process.
  TensorView from, to;
  int root = -1;
  ShardLayout layout{};  // Of the rows.
};

class Collectives {
 public:
  static constexpr int64_t kProposalBytes = 1024;

  virtual ~Collectives() = default;
  // Queues the transfers on their members' streams, as one batch.
  virtual absl::Status Run(const std::vector<Transfer>& transfers) = 0;
  // Fills in the other processes' proposals, in host memory that has kProposalBytes for each rank.
  // Every rank can do this, whatever else has gone wrong on it.
  virtual absl::Status ShareProposals(void* proposals) = 0;
  // Waits for all members' streams, up to the timeout.
  virtual absl::Status Wait() = 0;
  virtual bool aborted() const = 0;
};

}  // namespace keel::internal

#endif  // KEEL_GUARDS_INTERNAL_COLLECTIVES_H_
