// The inside of a Group: how its ranks agree, and exchange data.

#ifndef KEEL_GUARDS_INTERNAL_RANKS_H_
#define KEEL_GUARDS_INTERNAL_RANKS_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "guards/group.h"
#include "guards/internal/collectives.h"

namespace keel::internal {

// What a rank brings to a call.
struct Proposal {
  int64_t rows = 0;
  std::string terms;  // What all ranks must have in common, in words: "embeddings f32 [*, 128]".
  int64_t second_rows = 0;  // Of a second set, such as the keys.
};

class Ranks {
 public:
  // The members are ranks first_rank, first_rank + 1, ... of `size`.
  static absl::StatusOr<Group> CreateGroup(std::vector<Context> members, int first_rank, int size,
                                           std::unique_ptr<Collectives> collectives);

  // Calls propose(member) for each member. If that failed on any rank, or two ranks' terms differ,
  // every rank gets that error. Otherwise all get the layout of their rows.
  absl::StatusOr<ShardLayout> Agree(absl::FunctionRef<absl::StatusOr<Proposal>(int)> propose,
                                    ShardLayout* second = nullptr);

  // Runs step(member) for each member. Every rank gets the error of the lowest that had one.
  absl::Status Each(absl::FunctionRef<absl::Status(int)> step);

  // Adds to the terms of the next agreement: what a binding knows and a TensorView does not.
  void AddTerms(std::string terms) { callers_terms_ = std::move(terms); }

  absl::Status Exchange(const std::vector<Transfer>& transfers);

 private:
  friend class keel::Group;
  struct SentProposal;

  int members() const { return static_cast<int>(members_.size()); }

  std::vector<Context> members_;
  int first_rank_ = 0, size_ = 0;
  std::string callers_terms_;
  std::optional<FaultFields> last_fault_;
  std::unique_ptr<Collectives> collectives_;  // Last, because it uses the members' streams.
};

}  // namespace keel::internal

#endif  // KEEL_GUARDS_INTERNAL_RANKS_H_
