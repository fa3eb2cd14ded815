// One sharded call. Operations are local kernels around collectives: they work in steps, and ranks
// agree after each, so that none is left alone in a collective. A step plans the transfers that
// follow it. No output is written until every rank's arguments have passed.

#ifndef KEEL_DISTRIBUTED_CALL_H_
#define KEEL_DISTRIBUTED_CALL_H_

#include <deque>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "guards/internal/ranks.h"
#include "guards/operation.h"
#include "guards/workspace.h"

namespace keel::internal {

// A clause of a proposal's terms: ", embeddings f32 [*, 128]", with `free_axis` starred.
std::string Describe(const char* name, const TensorView& view, int free_axis = -1);

// One member's side of a call.
class Member {
 public:
  Member(Group& group, int index, const char* name)
      : index(index),
        rank(group.rank(index)),
        context(group.context(index)),
        name_(name),
        workspace_(context) {}

  absl::StatusOr<TensorView> Allocate(DType dtype, const Dims& shape) {
    return workspace_.Allocate(dtype, shape);
  }
  absl::Status Copy(const TensorView& to, const TensorView& from);
  // `view` itself if it is dense and of that dtype, and otherwise such a copy.
  absl::StatusOr<TensorView> Input(const TensorView& view, DType dtype);
  // Dense memory for a result, which reaches `output` at the end of the call. It may be `output`.
  absl::StatusOr<TensorView> Result(const TensorView& output, DType dtype);

  // These plan transfers, and return where the data will be once the step is over. `whole` has
  // every rank's rows, and `shard` this rank's.
  absl::StatusOr<TensorView> GatherRows(const ShardLayout& layout, const TensorView& shard,
                                        const TensorView& whole = {});
  void SumRows(const ShardLayout& layout, const TensorView& whole, const TensorView& shard) {
    Plan(Transfer::Kind::kSumRows, whole, shard, -1, layout);
  }
  void Sum(const TensorView& values) { Plan(Transfer::Kind::kAllReduce, values, values); }
  void Plan(Transfer::Kind kind, const TensorView& from, const TensorView& to, int root = -1,
            const ShardLayout& layout = ShardLayout()) {
    transfers_.push_back({kind, index, from, to, root, layout});
  }

  // Runs `body` with faults placed or muted as in `policy`. The rest of the context's stays.
  absl::Status With(FaultPolicy policy, absl::FunctionRef<absl::Status()> body);

  const int index, rank;
  Context& context;

 private:
  friend class Call;

  const char* name_;
  Workspace workspace_;
  std::vector<Transfer> transfers_;
  std::vector<std::pair<TensorView, TensorView>> results_;
};

class Call {
 public:
  // `entries` are the sizes of the per-member arguments.
  Call(Group& group, const char* name, std::initializer_list<size_t> entries);

  // `propose` validates a member's arguments with the operation given.
  absl::StatusOr<ShardLayout> Agree(
      absl::FunctionRef<absl::StatusOr<Proposal>(const Operation&, int member)> propose,
      ShardLayout* second = nullptr);
  absl::Status Step(absl::FunctionRef<absl::Status(Member&)> step);
  // The same without an agreement. If it fails on one rank, the others wait until the timeout.
  absl::Status StepAlone(absl::FunctionRef<absl::Status(Member&)> step);
  // Delivers the results.
  absl::Status Finish();

 private:
  absl::Status Exchange();

  Group& group_;
  const char* name_;
  bool complete_;
  std::deque<Member> members_;
};

}  // namespace keel::internal

#endif  // KEEL_DISTRIBUTED_CALL_H_
