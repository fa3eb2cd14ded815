// Gathering shards, and pairs from a sharded matrix.

#include "absl/strings/str_cat.h"
#include "distributed/call.h"
#include "distributed/sharded.h"
#include "guards/status_macros.h"
#include "kernels/common/layout.h"

namespace keel {
namespace {

using internal::Call;
using internal::Describe;
using internal::Member;
using internal::Proposal;
using internal::Transfer;

absl::StatusOr<Proposal> ProposeRows(const Operation& op, const Argument& shard) {
  KEEL_RETURN_IF_ERROR(op.Check({shard}, {}));
  if (shard.view.rank() == 0)
    return op.Invalid(shard.name, " is missing or a scalar; expected rows.");
  return Proposal{shard.view.shape[0], Describe(shard.name, shard.view, 0)};
}

absl::StatusOr<ShardLayout> AgreeOnShards(Call& call, const Group& group,
                                          const PerMember<TensorView>& shards, int root) {
  return call.Agree([&](const Operation& op, int m) -> absl::StatusOr<Proposal> {
    if (root < kAllRanks || root >= group.size())
      return op.Invalid("root is ", root, "; expected a rank below ", group.size(),
                        ", or kAllRanks.");
    KEEL_ASSIGN_OR_RETURN(Proposal proposal, ProposeRows(op, {"shard", shards[m]}));
    absl::StrAppend(&proposal.terms, ", root ", root);
    return proposal;
  });
}

// For a rank that has a whole. The others' are ignored.
absl::Status CheckWhole(const Member& member, const ShardLayout& layout, const TensorView& shard,
                        const TensorView& whole, bool backward) {
  const Operation op(member.context, backward ? "gather_shards_backward" : "gather_shards");
  const Argument part{"shard", shard}, all{"whole", whole};
  KEEL_RETURN_IF_ERROR(op.Check({backward ? all : part}, {backward ? part : all}));
  Dims shape = shard.shape;
  shape[0] = layout.total();
  return op.Expect(all, {shard.dtype}, shape);
}

bool HasWhole(const Member& member, int root) { return root == kAllRanks || root == member.rank; }

absl::Status PlanGather(Member& member, const ShardLayout& layout, const TensorView& shard,
                        const TensorView& whole, int root) {
  if (root == kAllRanks) return member.GatherRows(layout, shard, whole).status();
  if (root != member.rank) {
    KEEL_ASSIGN_OR_RETURN(const TensorView dense, member.Input(shard, shard.dtype));
    member.Plan(Transfer::Kind::kGatherRows, dense, {}, root, layout);
    return absl::OkStatus();
  }
  KEEL_ASSIGN_OR_RETURN(const TensorView all, member.Result(whole, whole.dtype));
  member.Plan(Transfer::Kind::kGatherRows, layout.Part(all, root), all, root, layout);
  return member.Copy(layout.Part(all, root), shard);
}

// Either direction of a sharded pair gather: all ranks' pairs meet each rank's rows.
absl::Status GatherAllPairs(Group& group, const PerMember<TensorView>& matrices,
                            const PerMember<IndexPairs>& pairs, const PerMember<TensorView>& values,
                            bool wrap_negative, bool backward) {
  Call call(group, backward ? "sharded_gather_pairs_backward" : "sharded_gather_pairs",
            {matrices.size(), pairs.size(), values.size()});
  KEEL_ASSIGN_OR_RETURN(const ShardLayout rows, call.Agree([&](const Operation& op, int m) {
    return ProposeRows(op, {"matrix", matrices[m]});
  }));
  KEEL_ASSIGN_OR_RETURN(const ShardLayout lists, call.Agree([&](const Operation& op,
                                                                int m) -> absl::StatusOr<Proposal> {
    const Argument i{"rows", pairs[m].rows}, j{"cols", pairs[m].cols}, each{"values", values[m]};
    const Argument matrix{"matrix", matrices[m]};
    KEEL_RETURN_IF_ERROR(op.Check({i, j, backward ? each : matrix}, {backward ? matrix : each}));
    KEEL_RETURN_IF_ERROR(op.Expect(matrix, internal::kFloatTypes, {-1, -1}));
    KEEL_RETURN_IF_ERROR(op.Expect(i, internal::kIndexTypes, {-1}));
    KEEL_RETURN_IF_ERROR(op.Expect(j, internal::kIndexTypes, i.view.shape));
    KEEL_RETURN_IF_ERROR(op.Expect(each, {matrices[m].dtype}, i.view.shape));
    return Proposal{i.view.size(), Describe("rows", i.view, 0) + Describe("cols", j.view, 0) +
                                       (wrap_negative ? ", wrap_negative" : "")};
  }));
  const auto options = [&](const Member& member) {
    return GatherOptions{wrap_negative, rows.begin(member.rank), rows.total()};
  };
  PerMember<IndexPairs> all(group.members());
  PerMember<TensorView> all_values(group.members());
  KEEL_RETURN_IF_ERROR(call.Step([&](Member& member) -> absl::Status {
    const int m = member.index;
    KEEL_ASSIGN_OR_RETURN(all[m].rows, member.GatherRows(lists, pairs[m].rows));
    KEEL_ASSIGN_OR_RETURN(all[m].cols, member.GatherRows(lists, pairs[m].cols));
    KEEL_ASSIGN_OR_RETURN(all_values[m], backward
                                             ? member.GatherRows(lists, values[m])
                                             : member.Allocate(values[m].dtype, {lists.total()}));
    // Each rank checks its own list against no rows, so that a fault names the rank it came from.
    const TensorView no_rows = matrices[m].Slice(0, 0, 0);
    return member.With({.rank = member.rank, .first_row = lists.begin(member.rank)}, [&] {
      return backward ? GatherPairsBackward(member.context, pairs[m], values[m], no_rows,
                                            options(member))
                      : GatherPairs(member.context, no_rows, pairs[m],
                                    lists.Part(all_values[m], member.rank), options(member));
    });
  }));
  KEEL_RETURN_IF_ERROR(call.Step([&](Member& member) -> absl::Status {
    const int m = member.index;
    if (!backward) {
      KEEL_ASSIGN_OR_RETURN(const TensorView mine, member.Result(values[m], values[m].dtype));
      member.SumRows(lists, all_values[m], mine);
    }
    return member.With({.muted = true}, [&] {
      return backward
                 ? GatherPairsBackward(member.context, all[m], all_values[m], matrices[m],
                                       options(member))
                 : GatherPairs(member.context, matrices[m], all[m], all_values[m], options(member));
    });
  }));
  return call.Finish();
}

}  // namespace

absl::StatusOr<ShardLayout> LayoutOf(Group& group, const PerMember<TensorView>& shards) {
  Call call(group, "layout_of", {shards.size()});
  return AgreeOnShards(call, group, shards, kAllRanks);
}

absl::Status GatherShards(Group& group, const PerMember<TensorView>& shards,
                          const PerMember<TensorView>& wholes, int root) {
  Call call(group, "gather_shards", {shards.size(), wholes.size()});
  KEEL_ASSIGN_OR_RETURN(const ShardLayout layout, AgreeOnShards(call, group, shards, root));
  KEEL_RETURN_IF_ERROR(call.Step([&](Member& member) {
    const int m = member.index;
    return HasWhole(member, root) ? CheckWhole(member, layout, shards[m], wholes[m], false)
                                  : absl::OkStatus();
  }));
  KEEL_RETURN_IF_ERROR(call.Step([&](Member& member) {
    return PlanGather(member, layout, shards[member.index], wholes[member.index], root);
  }));
  return call.Finish();
}

absl::Status GatherShardsInto(Group& group, const PerMember<TensorView>& shards,
                              MakeWhole make_whole, int root) {
  Call call(group, "gather_shards", {shards.size()});
  KEEL_ASSIGN_OR_RETURN(const ShardLayout layout, AgreeOnShards(call, group, shards, root));
  KEEL_RETURN_IF_ERROR(call.Step([&](Member& member) -> absl::Status {
    const TensorView& shard = shards[member.index];
    TensorView whole;
    if (HasWhole(member, root)) {
      KEEL_ASSIGN_OR_RETURN(whole, make_whole(member.index, layout));
      KEEL_RETURN_IF_ERROR(CheckWhole(member, layout, shard, whole, false));
    }
    return PlanGather(member, layout, shard, whole, root);
  }));
  return call.Finish();
}

absl::Status GatherShardsBackward(Group& group, const PerMember<TensorView>& grad_wholes,
                                  const PerMember<TensorView>& grad_shards, int root) {
  Call call(group, "gather_shards_backward", {grad_wholes.size(), grad_shards.size()});
  KEEL_ASSIGN_OR_RETURN(const ShardLayout layout, AgreeOnShards(call, group, grad_shards, root));
  KEEL_RETURN_IF_ERROR(call.Step([&](Member& member) {
    const TensorView& shard = grad_shards[member.index];
    return HasWhole(member, root)
               ? CheckWhole(member, layout, shard, grad_wholes[member.index], true)
               : Operation(member.context, "gather_shards_backward").Check({}, {{"shard", shard}});
  }));
  KEEL_RETURN_IF_ERROR(call.Step([&](Member& member) -> absl::Status {
    const TensorView &shard = grad_shards[member.index], &whole = grad_wholes[member.index];
    // A sum of 16-bit floats is rounded once.
    const bool widens =
        root == kAllRanks && (shard.dtype == DType::kF16 || shard.dtype == DType::kBF16);
    const DType dtype = widens ? DType::kF32 : shard.dtype;
    KEEL_ASSIGN_OR_RETURN(const TensorView mine, member.Result(shard, dtype));
    if (root != kAllRanks && root != member.rank) {
      member.Plan(Transfer::Kind::kScatterRows, {}, mine, root, layout);
      return absl::OkStatus();
    }
    KEEL_ASSIGN_OR_RETURN(const TensorView all, member.Input(whole, dtype));
    if (root == kAllRanks) {
      member.SumRows(layout, all, mine);
      return absl::OkStatus();
    }
    member.Plan(Transfer::Kind::kScatterRows, all, mine, root, layout);
    return member.Copy(mine, layout.Part(all, root));
  }));
  return call.Finish();
}

absl::Status ShardedGatherPairs(Group& group, const PerMember<TensorView>& matrices,
                                const PerMember<IndexPairs>& pairs,
                                const PerMember<TensorView>& outputs,
                                const ShardedGatherOptions& options) {
  return GatherAllPairs(group, matrices, pairs, outputs, options.wrap_negative, false);
}

absl::Status ShardedGatherPairsBackward(Group& group, const PerMember<IndexPairs>& pairs,
                                        const PerMember<TensorView>& grad_outputs,
                                        const PerMember<TensorView>& grad_matrices,
                                        const ShardedGatherOptions& options) {
  return GatherAllPairs(group, grad_matrices, pairs, grad_outputs, options.wrap_negative, true);
}

}  // namespace keel
