#include "distributed/call.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "guards/status_macros.h"
#include "kernels/common/layout.h"

namespace keel::internal {

std::string Describe(const char* name, const TensorView& view, int free_axis) {
  if (!view.present()) return absl::StrCat(", no ", name);
  std::string text = absl::StrCat(", ", name, " ", Name(view.dtype), " [");
  for (int i = 0; i < view.rank(); ++i)
    absl::StrAppend(&text, i > 0 ? ", " : "", i == free_axis ? "*" : absl::StrCat(view.shape[i]));
  return text + "]";
}

absl::Status Member::Copy(const TensorView& to, const TensorView& from) {
  Operation op(context, name_);
  return Convert(op, to, from);
}

absl::StatusOr<TensorView> Member::Input(const TensorView& view, DType dtype) {
  if (view.dense() && view.dtype == dtype) return view;
  KEEL_ASSIGN_OR_RETURN(TensorView dense, Allocate(dtype, view.shape));
  KEEL_RETURN_IF_ERROR(Copy(dense, view));
  return dense;
}

absl::StatusOr<TensorView> Member::Result(const TensorView& output, DType dtype) {
  if (output.dense() && output.dtype == dtype) return output;
  KEEL_ASSIGN_OR_RETURN(TensorView staged, Allocate(dtype, output.shape));
  results_.emplace_back(output, staged);
  return staged;
}

absl::StatusOr<TensorView> Member::GatherRows(const ShardLayout& layout, const TensorView& shard,
                                              const TensorView& whole) {
  Dims shape = shard.shape;
  shape[0] = layout.total();
  KEEL_ASSIGN_OR_RETURN(
      TensorView all, whole.present() ? Result(whole, whole.dtype) : Allocate(shard.dtype, shape));
  KEEL_RETURN_IF_ERROR(Copy(layout.Part(all, rank), shard));
  Plan(Transfer::Kind::kGatherRows, layout.Part(all, rank), all, -1, layout);
  return all;
}

absl::Status Member::With(FaultPolicy policy, absl::FunctionRef<absl::Status()> body) {
  const FaultPolicy before = context.SetFaultPolicy({});
  policy.muted |= before.muted;
  policy.skip = before.skip;
  policy.tag = before.tag;
  context.SetFaultPolicy(policy);
  absl::Status status = body();
  context.SetFaultPolicy(before);
  return status;
}

Call::Call(Group& group, const char* name, std::initializer_list<size_t> entries)
    : group_(group),
      name_(name),
      complete_(std::ranges::count(entries, group.members()) == std::ssize(entries)) {
  for (int member = 0; member < group.members(); ++member)
    members_.emplace_back(group, member, name);
}

absl::StatusOr<ShardLayout> Call::Agree(
    absl::FunctionRef<absl::StatusOr<Proposal>(const Operation&, int)> propose,
    ShardLayout* second) {
  return group_.ranks().Agree(
      [&](int member) -> absl::StatusOr<Proposal> {
        const Operation op(group_.context(member), name_);
        if (!complete_)
          return op.Invalid("each argument needs ", group_.members(),
                            " entries, one for each member of the group.");
        KEEL_ASSIGN_OR_RETURN(Proposal proposal, propose(op, member));
        proposal.terms.insert(0, name_);
        return proposal;
      },
      second);
}

absl::Status Call::Step(absl::FunctionRef<absl::Status(Member&)> step) {
  KEEL_RETURN_IF_ERROR(group_.ranks().Each([&](int member) { return step(members_[member]); }));
  return Exchange();
}

absl::Status Call::StepAlone(absl::FunctionRef<absl::Status(Member&)> step) {
  for (Member& member : members_) KEEL_RETURN_IF_ERROR(step(member));
  return Exchange();
}

absl::Status Call::Exchange() {
  std::vector<Transfer> transfers;
  for (Member& member : members_)
    std::ranges::move(std::exchange(member.transfers_, {}), std::back_inserter(transfers));
  return transfers.empty() ? absl::OkStatus() : group_.ranks().Exchange(transfers);
}

// No collective follows, and only a failing GPU can fail here, so the ranks need not agree again.
absl::Status Call::Finish() {
  for (Member& member : members_) {
    for (const auto& [output, staged] : member.results_)
      KEEL_RETURN_IF_ERROR(member.Copy(output, staged));
  }
  return absl::OkStatus();
}

}  // namespace keel::internal
