// Pair losses over the global batch. Ranks gather the embeddings, and sum four totals.

#include "absl/strings/str_cat.h"
#include "distributed/call.h"
#include "distributed/sharded.h"
#include "guards/status_macros.h"
#include "kernels/common/layout.h"

namespace keel {
namespace {

using internal::Describe;
using internal::Member;
using internal::Proposal;

absl::StatusOr<Proposal> Propose(const Operation& op, const PairLossInputs& in,
                                 const PairLossOutputs& out, const std::string& options) {
  const Argument x{"embeddings", in.embeddings}, y{"labels", in.labels},
      gradient{"grad_embeddings", out.grad_embeddings};
  const Argument upstream{"grad_loss", in.grad_loss}, loss{"loss", out.loss},
      totals{"totals", out.totals};
  KEEL_RETURN_IF_ERROR(op.Check({x, y, upstream}, {loss, gradient, totals}));
  KEEL_RETURN_IF_ERROR(op.Expect(x, internal::kFloatTypes, {-1, -1}));
  KEEL_RETURN_IF_ERROR(op.Expect(y, internal::kLabelTypes, {x.view.shape[0]}));
  const std::initializer_list<DType> dtypes = {x.view.dtype, AccumulatorOf(x.view.dtype)};
  KEEL_RETURN_IF_ERROR(op.ExpectIfGiven(gradient, dtypes, x.view.shape));
  KEEL_RETURN_IF_ERROR(op.ExpectIfGiven(upstream, dtypes, {}));
  KEEL_RETURN_IF_ERROR(op.ExpectIfGiven(loss, dtypes, {}));
  KEEL_RETURN_IF_ERROR(op.ExpectIfGiven(totals, {DType::kF64}, {kPairTotalsSize}));
  if (!loss.view.present() && !gradient.view.present() && !totals.view.present())
    return op.Invalid("no output was given; expected loss, grad_embeddings or both.");
  if (in.pairs.positives.present() || in.triplets.anchors.present() || in.totals.present() ||
      in.ref_embeddings.present() || in.ref_labels.present() || out.grad_ref_embeddings.present()) {
    return op.Invalid("expected embeddings and labels, without lists, totals or references.");
  }
  return Proposal{x.view.shape[0], Describe(x.name, x.view, 0) + Describe(y.name, y.view, 0) +
                                       Describe(gradient.name, gradient.view, 0) + options};
}

template <typename Options>
absl::Status Compute(Group& group, const char* name, const PerMember<PairLossInputs>& inputs,
                     const PerMember<PairLossOutputs>& outputs, Options options,
                     const std::string& terms,
                     absl::Status (*loss)(Context&, const PairLossInputs&, const PairLossOutputs&,
                                          const Options&)) {
  internal::Call call(group, name, {inputs.size(), outputs.size()});
  const std::string common = absl::StrCat(
      terms, ", metric ", options.distance.metric, options.distance.normalize ? ", normalize" : "",
      options.mean == MeanOver::kAllTerms ? ", the plain mean" : "");
  KEEL_ASSIGN_OR_RETURN(
      const ShardLayout layout,
      call.Agree([&](const Operation& op, int m) -> absl::StatusOr<Proposal> {
        if (options.anchors.begin != 0 || options.anchors.end != -1)
          return op.Invalid("anchors was set; expected none, since each rank takes its own rows.");
        return Propose(op, inputs[m], outputs[m], common);
      }));
  const auto own = [&](const Member& member) {
    options.anchors = {layout.begin(member.rank), layout.end(member.rank)};
    return options;
  };
  PerMember<PairLossInputs> all(group.members());
  KEEL_RETURN_IF_ERROR(call.Step([&](Member& member) -> absl::Status {
    KEEL_ASSIGN_OR_RETURN(all[member.index].embeddings,
                          member.GatherRows(layout, inputs[member.index].embeddings));
    KEEL_ASSIGN_OR_RETURN(all[member.index].labels,
                          member.GatherRows(layout, inputs[member.index].labels));
    return absl::OkStatus();
  }));
  KEEL_RETURN_IF_ERROR(call.Step([&](Member& member) -> absl::Status {
    KEEL_ASSIGN_OR_RETURN(const TensorView totals, member.Allocate(DType::kF64, {kPairTotalsSize}));
    KEEL_RETURN_IF_ERROR(loss(member.context, all[member.index], {.totals = totals}, own(member)));
    member.Sum(all[member.index].totals = totals);
    return absl::OkStatus();
  }));
  KEEL_RETURN_IF_ERROR(call.Step([&](Member& member) -> absl::Status {
    PairLossInputs& in = all[member.index];
    PairLossOutputs out = outputs[member.index];
    in.grad_loss = inputs[member.index].grad_loss;
    const TensorView gradient = out.grad_embeddings;
    if (!gradient.present()) return loss(member.context, in, out, own(member));
    const DType wide = AccumulatorOf(gradient.dtype);
    KEEL_ASSIGN_OR_RETURN(out.grad_embeddings, member.Allocate(wide, in.embeddings.shape));
    KEEL_RETURN_IF_ERROR(loss(member.context, in, out, own(member)));
    // The contrastive gradient of a rank's own rows is already complete.
    if (std::is_same_v<Options, ContrastiveOptions>)
      return member.Copy(gradient, layout.Part(out.grad_embeddings, member.rank));
    KEEL_ASSIGN_OR_RETURN(const TensorView mine, member.Result(gradient, wide));
    member.SumRows(layout, out.grad_embeddings, mine);
    return absl::OkStatus();
  }));
  return call.Finish();
}

}  // namespace

absl::Status ShardedContrastiveLoss(Group& group, const PerMember<PairLossInputs>& inputs,
                                    const PerMember<PairLossOutputs>& outputs,
                                    const ContrastiveOptions& options) {
  return Compute(group, "sharded_contrastive_loss", inputs, outputs, options,
                 absl::StrCat(", margins ", options.pos_margin, " and ", options.neg_margin),
                 ContrastiveLoss);
}

absl::Status ShardedTripletMarginLoss(Group& group, const PerMember<PairLossInputs>& inputs,
                                      const PerMember<PairLossOutputs>& outputs,
                                      const TripletOptions& options) {
  return Compute(group, "sharded_triplet_margin_loss", inputs, outputs, options,
                 absl::StrCat(", margin ", options.margin, ", mining ", options.mining,
                              options.swap ? ", swap" : "", options.smooth ? ", smooth" : ""),
                 TripletMarginLoss);
}

}  // namespace keel
