// Cross-entropy with the rows or the classes split between ranks.

#include "absl/strings/str_cat.h"
#include "distributed/call.h"
#include "distributed/sharded.h"
#include "guards/status_macros.h"
#include "kernels/checks/fingerprint.h"
#include "kernels/common/layout.h"
#include "kernels/cross_entropy/arguments.h"

namespace keel {
namespace {

using internal::Describe;
using internal::Proposal;
using internal::Side;
using internal::Transfer;
using internal::cross_entropy::CheckArguments;

constexpr int kRows = 0, kClasses = 1;

std::string DescribeMismatch(const Fault& fault) {
  return absl::StrCat("the ranks disagree: the labels or weights of rank ", fault.position,
                      " differ from those of rank 0. With the classes split, every rank needs the "
                      "same rows.");
}
constexpr FaultKind kMismatch = {
    .plural = "ranks", .names = {"labels"}, .describe = DescribeMismatch, .invalid = true};

absl::StatusOr<ShardLayout> AgreeOnLogits(internal::Call& call,
                                          const PerMember<CrossEntropyInputs>& inputs,
                                          const PerMember<CrossEntropyOutputs>& outputs,
                                          const CrossEntropyOptions& o, int axis) {
  return call.Agree([&](const Operation& op, int m) -> absl::StatusOr<Proposal> {
    const CrossEntropyInputs& in = inputs[m];
    const TensorView& logits = in.logits;
    KEEL_RETURN_IF_ERROR(op.Check({{"logits", logits}}, {}));
    KEEL_RETURN_IF_ERROR(op.Expect({"logits", logits}, internal::kFloatTypes));
    if (logits.rank() < 2)
      return op.Invalid("logits has shape ", ToString(logits.shape), "; expected [N, C, ...].");
    // With the classes split, the rest cannot be checked until their total is known.
    if (axis == kRows) KEEL_RETURN_IF_ERROR(CheckArguments(op, {in, outputs[m], o}));
    const auto flag = [](const TensorView& view, const char* text) {
      return view.present() ? text : "";
    };
    return Proposal{
        logits.shape[axis],
        absl::StrCat(Describe("logits", logits, axis), outputs[m].loss.present() ? "" : ", no loss",
                     flag(in.soft_targets, ", soft_targets"), flag(in.weight, ", weight"),
                     flag(in.denominator, ", a denominator"), ", reduction ", o.reduction,
                     ", ignore_index ", o.ignore_index, ", label_smoothing ", o.label_smoothing,
                     ", softcap ", o.softcap, ", z_loss ", o.z_loss)};
  });
}

}  // namespace

absl::Status DataParallelCrossEntropy(Group& group, const PerMember<CrossEntropyInputs>& inputs,
                                      const PerMember<CrossEntropyOutputs>& outputs,
                                      const CrossEntropyOptions& options) {
  internal::Call call(group, "data_parallel_cross_entropy", {inputs.size(), outputs.size()});
  KEEL_ASSIGN_OR_RETURN(const ShardLayout layout,
                        AgreeOnLogits(call, inputs, outputs, options, kRows));
  const bool reduces = options.reduction != Reduction::kNone;
  PerMember<CrossEntropyInputs> in = inputs;
  // With the global denominator known first, the logits are read once.
  if (reduces && !in[0].denominator.present()) {
    KEEL_RETURN_IF_ERROR(call.Step([&](Side& side) -> absl::Status {
      CrossEntropyInputs& mine = in[side.member];
      const bool two = mine.weight.present() && options.z_loss > 0;
      KEEL_ASSIGN_OR_RETURN(const TensorView weight, side.Allocate(AccumulatorOf(mine.logits.dtype),
                                                                   two ? Dims{2} : Dims()));
      KEEL_RETURN_IF_ERROR(side.With({.muted = true}, [&] {
        return CrossEntropy(side.context, mine, {.denominator = weight}, options);
      }));
      side.Sum(mine.denominator = weight);
      return absl::OkStatus();
    }));
  }
  KEEL_RETURN_IF_ERROR(call.Step([&](Side& side) -> absl::Status {
    CrossEntropyOutputs out = outputs[side.member];
    const DType dtype = in[side.member].logits.dtype;
    if (reduces && out.loss.present()) {
      KEEL_ASSIGN_OR_RETURN(out.loss, side.Result(out.loss, AccumulatorOf(dtype)));
      side.Sum(out.loss);
    }
    return side.With({.rank = side.rank, .first_row = layout.begin(side.rank)},
                     [&] { return CrossEntropy(side.context, in[side.member], out, options); });
  }));
  return call.Finish();
}

absl::Status VocabParallelCrossEntropy(Group& group, const PerMember<CrossEntropyInputs>& inputs,
                                       const PerMember<CrossEntropyOutputs>& outputs,
                                       const CrossEntropyOptions& options) {
  return VocabParallelCrossEntropyKeeping(group, inputs, outputs,
                                          PerMember<TensorView>(inputs.size()), options)
      .status();
}

absl::StatusOr<ShardLayout> VocabParallelCrossEntropyKeeping(
    Group& group, const PerMember<CrossEntropyInputs>& inputs,
    const PerMember<CrossEntropyOutputs>& outputs, const PerMember<TensorView>& kept,
    const CrossEntropyOptions& options) {
  static constexpr char kName[] = "vocab_parallel_cross_entropy";
  internal::Call call(group, kName, {inputs.size(), outputs.size(), kept.size()});
  KEEL_ASSIGN_OR_RETURN(ShardLayout layout,
                        AgreeOnLogits(call, inputs, outputs, options, kClasses));
  const auto shard = [&](const Side& side) {
    return ClassShard{layout.begin(side.rank), layout.total()};
  };
  PerMember<TensorView> summaries = kept, hashes(group.members());
  KEEL_RETURN_IF_ERROR(call.Step([&](Side& side) -> absl::Status {
    const CrossEntropyInputs& in = inputs[side.member];
    const DType wide = AccumulatorOf(in.logits.dtype);
    Dims row_shape = in.logits.shape;
    row_shape[1] = 1;
    const Dims shape = {group.size(), DenseBytes(DType::kU8, row_shape), kRowSummarySize};
    TensorView& all = summaries[side.member];
    if (!all.present()) {
      KEEL_ASSIGN_OR_RETURN(all, side.Allocate(wide, shape));
    }
    Operation op(side.context, kName);
    KEEL_RETURN_IF_ERROR(op.Expect({"summaries", all}, {wide}, shape));
    KEEL_RETURN_IF_ERROR(
        CheckArguments(op, {in, outputs[side.member], options, false,
                            internal::cross_entropy::Phase::kFinish, shard(side), all}));
    const TensorView mine(all.Slice(0, side.rank, side.rank + 1).data, wide, {shape[1], shape[2]},
                          all.device);
    side.Plan(Transfer::Kind::kAllGather, mine, all);

    KEEL_ASSIGN_OR_RETURN(hashes[side.member], side.Allocate(DType::kI64, {group.size()}));
    const TensorView hash = hashes[side.member].Slice(0, side.rank, side.rank + 1);
    KEEL_RETURN_IF_ERROR(internal::Fingerprint(op, {in.labels, in.weight}, hash.as<int64_t>()));
    side.Plan(Transfer::Kind::kAllGather, hash, hashes[side.member]);
    return SummarizeClassShard(side.context, in, shard(side), mine, options);
  }));
  KEEL_RETURN_IF_ERROR(call.Step([&](Side& side) {
    Operation op(side.context, kName);
    KEEL_RETURN_IF_ERROR(
        internal::CheckAllEqual(op, hashes[side.member].as<int64_t>(), group.size(), kMismatch));
    return side.With({.rank = side.rank}, [&] {
      return CrossEntropyFromSummaries(side.context, inputs[side.member], shard(side),
                                       summaries[side.member], outputs[side.member], options);
    });
  }));
  return layout;
}

}  // namespace keel
