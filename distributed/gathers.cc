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
using internal::Proposal;
using internal::Side;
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
absl::Status CheckWhole(const Side& side, const ShardLayout& layout, const TensorView& shard,
                        const TensorView& whole, bool backward) {
  const Operation op(side.context, backward ? "gather_shards_backward" : "gather_shards");
  const Argument part{"shard", shard}, all{"whole", whole};
  KEEL_RETURN_IF_ERROR(op.Check({backward ? all : part}, {backward ? part : all}));
  Dims shape = shard.shape;
  shape[0] = layout.total();
  return op.Expect(all, {shard.dtype}, shape);
}

bool HasWhole(const Side& side, int root) { return root == kAllRanks || root == side.rank; }

absl::Status PlanGather(Side& side, const ShardLayout& layout, const TensorView& shard,
                        const TensorView& whole, int root) {
  if (root == kAllRanks) return side.GatherRows(layout, shard, whole).status();
  if (root != side.rank) {
    KEEL_ASSIGN_OR_RETURN(const TensorView dense, side.Input(shard, shard.dtype));
    side.Plan(Transfer::Kind::kGatherRows, dense, {}, root, layout);
    return absl::OkStatus();
  }
  KEEL_ASSIGN_OR_RETURN(const TensorView all, side.Result(whole, whole.dtype));
  side.Plan(Transfer::Kind::kGatherRows, layout.Part(all, root), all, root, layout);
  return side.Copy(layout.Part(all, root), shard);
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
  const auto options = [&](const Side& side) {
    return GatherOptions{wrap_negative, rows.begin(side.rank), rows.total()};
  };
  PerMember<IndexPairs> all(group.members());
  PerMember<TensorView> all_values(group.members());
  KEEL_RETURN_IF_ERROR(call.Step([&](Side& side) -> absl::Status {
    const int m = side.member;
    KEEL_ASSIGN_OR_RETURN(all[m].rows, side.GatherRows(lists, pairs[m].rows));
    KEEL_ASSIGN_OR_RETURN(all[m].cols, side.GatherRows(lists, pairs[m].cols));
    KEEL_ASSIGN_OR_RETURN(all_values[m], backward
                                             ? side.GatherRows(lists, values[m])
                                             : side.Allocate(values[m].dtype, {lists.total()}));
    // Each rank checks its own list against no rows, so that a fault names the rank it came from.
    const TensorView no_rows = matrices[m].Slice(0, 0, 0);
    return side.With({.rank = side.rank, .first_row = lists.begin(side.rank)}, [&] {
      return backward
                 ? GatherPairsBackward(side.context, pairs[m], values[m], no_rows, options(side))
                 : GatherPairs(side.context, no_rows, pairs[m],
                               lists.Part(all_values[m], side.rank), options(side));
    });
  }));
  KEEL_RETURN_IF_ERROR(call.Step([&](Side& side) -> absl::Status {
    const int m = side.member;
    if (!backward) {
      KEEL_ASSIGN_OR_RETURN(const TensorView mine, side.Result(values[m], values[m].dtype));
      side.SumRows(lists, all_values[m], mine);
    }
    return side.With({.muted = true}, [&] {
      return backward
                 ? GatherPairsBackward(side.context, all[m], all_values[m], matrices[m],
                                       options(side))
                 : GatherPairs(side.context, matrices[m], all[m], all_values[m], options(side));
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
  KEEL_RETURN_IF_ERROR(call.Step([&](Side& side) {
    const int m = side.member;
    return HasWhole(side, root) ? CheckWhole(side, layout, shards[m], wholes[m], false)
                                : absl::OkStatus();
  }));
  KEEL_RETURN_IF_ERROR(call.Step([&](Side& side) {
    return PlanGather(side, layout, shards[side.member], wholes[side.member], root);
  }));
  return call.Finish();
}

absl::Status GatherShardsInto(Group& group, const PerMember<TensorView>& shards,
                              MakeWhole make_whole, int root) {
  Call call(group, "gather_shards", {shards.size()});
  KEEL_ASSIGN_OR_RETURN(const ShardLayout layout, AgreeOnShards(call, group, shards, root));
  KEEL_RETURN_IF_ERROR(call.Step([&](Side& side) -> absl::Status {
    const TensorView& shard = shards[side.member];
    TensorView whole;
    if (HasWhole(side, root)) {
      KEEL_ASSIGN_OR_RETURN(whole, make_whole(side.member, layout));
      KEEL_RETURN_IF_ERROR(CheckWhole(side, layout, shard, whole, false));
    }
    return PlanGather(side, layout, shard, whole, root);
  }));
  return call.Finish();
}

absl::Status GatherShardsBackward(Group& group, const PerMember<TensorView>& grad_wholes,
                                  const PerMember<TensorView>& grad_shards, int root) {
  Call call(group, "gather_shards_backward", {grad_wholes.size(), grad_shards.size()});
  KEEL_ASSIGN_OR_RETURN(const ShardLayout layout, AgreeOnShards(call, group, grad_shards, root));
  KEEL_RETURN_IF_ERROR(call.Step([&](Side& side) {
    const TensorView& shard = grad_shards[side.member];
    return HasWhole(side, root)
               ? CheckWhole(side, layout, shard, grad_wholes[side.member], true)
               : Operation(side.context, "gather_shards_backward").Check({}, {{"shard", shard}});
  }));
  KEEL_RETURN_IF_ERROR(call.Step([&](Side& side) -> absl::Status {
    const TensorView &shard = grad_shards[side.member], &whole = grad_wholes[side.member];
    // A sum of 16-bit floats is rounded once.
    const bool widens =
        root == kAllRanks && (shard.dtype == DType::kF16 || shard.dtype == DType::kBF16);
    const DType dtype = widens ? DType::kF32 : shard.dtype;
    KEEL_ASSIGN_OR_RETURN(const TensorView mine, side.Result(shard, dtype));
    if (root != kAllRanks && root != side.rank) {
      side.Plan(Transfer::Kind::kScatterRows, {}, mine, root, layout);
      return absl::OkStatus();
    }
    KEEL_ASSIGN_OR_RETURN(const TensorView all, side.Input(whole, dtype));
    if (root == kAllRanks) {
      side.SumRows(layout, all, mine);
      return absl::OkStatus();
    }
    side.Plan(Transfer::Kind::kScatterRows, all, mine, root, layout);
    return side.Copy(mine, layout.Part(all, root));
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
