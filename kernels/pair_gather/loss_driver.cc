#include "kernels/pair_gather/loss_driver.h"

#include <algorithm>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "kernels/common/layout.h"
#include "kernels/pair_gather/arguments.h"

namespace keel::internal::pair_gather {
namespace {

static_assert(sizeof(Totals) == kPairTotalsSize * sizeof(double));

std::string EmbeddingsHint(const Fault& fault) {
  return absl::StrCat("There are ", fault.site.limits[0], " embeddings.",
                      PartHint(fault, "the embeddings"));
}

// By ListKind.
constexpr FaultKind kLists[] = {
    {"positive pairs", {"positive_anchors", "positives"}, EmbeddingsHint},
    {"negative pairs", {"negative_anchors", "negatives"}, EmbeddingsHint},
    {"triplets", {"anchors", "positives", "negatives"}, EmbeddingsHint}};

template <typename A>
class Driver {
 public:
  Driver(Operation& op, const Loss& loss)
      : op_(op), loss_(loss), wants_gradient_(loss.out.grad_embeddings.present()) {}

  absl::Status Compute() {
    const auto& [in, out, kind, margins, distance, anchors] = loss_;
    KEEL_ASSIGN_OR_RETURN(x_, Prepared<A>::From(op_, in.embeddings, distance.normalize));
    KEEL_ASSIGN_OR_RETURN(given_, DenseInput(op_, in.totals, DType::kF64));
    KEEL_ASSIGN_OR_RETURN(const TensorView totals, op_.Scratch(DType::kF64, {kPairTotalsSize}));
    KEEL_ASSIGN_OR_RETURN(poison_, op_.Scratch<A>(1));
    totals_ = totals.as<Totals>();
    const bool contrastive = kind == LossKind::kContrastive;
    if (given_.present() && !wants_gradient_) {
      KEEL_RETURN_IF_ERROR(Finish(nullptr, 0));
    } else if (!in.labels.present()) {
      KEEL_RETURN_IF_ERROR(contrastive ? ListedPairs() : ListedTriplets(in.triplets, false));
    } else {
      KEEL_RETURN_IF_ERROR(StartBands());
      KEEL_RETURN_IF_ERROR(contrastive                      ? AllPairs()
                           : kind == LossKind::kAllTriplets ? AllTriplets()
                                                            : HardTriplets());
    }
    KEEL_RETURN_IF_ERROR(Convert(op_, out.totals, totals));
    if (!wants_gradient_) return absl::OkStatus();
    Denormalize<A> step = x_.Backward(gradient_, out.grad_embeddings);
    step.upstream = AsArray(in.grad_loss);
    step.mean_of = contrastive ? nullptr : totals_;
    step.poison = poison_;
    return Run(op_, step, x_.rows, x_.unit.width);
  }

 private:
  A margin(int side) const { return static_cast<A>(loss_.margins[side]); }

  // Settles the totals and the loss: from these partial totals, unless the caller gave its own.
  absl::Status Finish(const Totals* partials, int64_t count) {
    const Conclude<A> step{given_.present() ? given_.as<Totals>() : partials,
                           given_.present() ? 1 : count,
                           x_.poison,
                           x_.rows,
                           totals_,
                           poison_,
                           AsArray(loss_.out.loss)};
    return Run(op_, step, 1, kBlockTeamElements, Widest::kBlock);
  }

  absl::StatusOr<ListedTerms<A>> Listed(ListKind kind, std::initializer_list<TensorView> lists) {
    ListedTerms<A> step{.kind = kind,
                        .unit = x_.unit,
                        .metric = loss_.distance.metric,
                        .margin = margin(kind == ListKind::kNegative)};
    KEEL_ASSIGN_OR_RETURN(step.indices, MakeIndices(op_, lists,
                                                    {.kind = &kLists[static_cast<int>(kind)],
                                                     .limits = {x_.rows, x_.rows, x_.rows}}));
    step.per_item = step.indices.size / kListedParts + 1;
    return step;
  }
  static int64_t Items(const ListedTerms<A>& step) {
    return CeilDiv(step.indices.size, step.per_item);
  }
  absl::Status RunListed(const ListedTerms<A>& step) {
    return Run(op_, step, Items(step), x_.unit.width);
  }

  absl::Status SumPulls(const Pulls<A>& pulls) {
    KEEL_ASSIGN_OR_RETURN(gradient_,
                          x_.SumPulls(op_, pulls, 0, 2 * pulls.pairs, x_, loss_.distance.metric));
    return absl::OkStatus();
  }

  // The two sides have their own denominators, so the gradient is a second pass.
  absl::Status ListedPairs() {
    const PairLists& lists = loss_.in.pairs;
    KEEL_ASSIGN_OR_RETURN(ListedTerms<A> same,
                          Listed(ListKind::kPositive, {lists.positive_anchors, lists.positives}));
    KEEL_ASSIGN_OR_RETURN(ListedTerms<A> other,
                          Listed(ListKind::kNegative, {lists.negative_anchors, lists.negatives}));
    KEEL_ASSIGN_OR_RETURN(Totals * partials, op_.Scratch<Totals>(Items(same) + Items(other)));
    if (!given_.present()) {
      for (ListedTerms<A>* step : {&same, &other}) {
        step->partials = partials + (step == &same ? 0 : Items(same));
        KEEL_RETURN_IF_ERROR(RunListed(*step));
        step->indices.faults = step->indices.faults.Muted();
      }
    }
    KEEL_RETURN_IF_ERROR(Finish(partials, Items(same) + Items(other)));
    if (!wants_gradient_) return absl::OkStatus();
    KEEL_ASSIGN_OR_RETURN(
        const Pulls<A> pulls,
        NewPulls<A>(op_, same.indices.size + other.indices.size, x_.rows, x_.rows));
    other.first_pull = same.indices.size;
    for (ListedTerms<A>* step : {&same, &other}) {
      step->mean_of = totals_;
      step->pulls = pulls;
      KEEL_RETURN_IF_ERROR(RunListed(*step));
    }
    return SumPulls(pulls);
  }

  absl::Status ListedTriplets(const TripletLists& lists, bool mined) {
    KEEL_ASSIGN_OR_RETURN(
        ListedTerms<A> step,
        Listed(ListKind::kTriplet, {lists.anchors, lists.positives, lists.negatives}));
    step.mined = mined;
    if (mined) step.indices.faults = step.indices.faults.Muted();
    KEEL_ASSIGN_OR_RETURN(step.partials, op_.Scratch<Totals>(Items(step)));
    if (wants_gradient_) {
      KEEL_ASSIGN_OR_RETURN(step.pulls, NewPulls<A>(op_, 2 * step.indices.size, x_.rows, x_.rows));
    }
    KEEL_RETURN_IF_ERROR(RunListed(step));
    KEEL_RETURN_IF_ERROR(Finish(step.partials, Items(step)));
    return wants_gradient_ ? SumPulls(step.pulls) : absl::OkStatus();
  }

  int anchors() const { return static_cast<int>(loss_.anchors.end - loss_.anchors.begin); }

  absl::Status StartBands() {
    const auto size = static_cast<int>(x_.rows);
    // Half a panel more, so that a column's elements fall in different cache sets.
    const int64_t pitch = RoundUp(size, kWidthAlignment) + kWidthAlignment / 2;
    const int64_t fit = (op_.device().is_cuda() ? kGpuBandBytes() : kCpuBandBytes) /
                        std::max(size, 1) / static_cast<int64_t>(sizeof(A));
    band_rows_ = static_cast<int>(std::min<int64_t>(
        std::max<int64_t>(fit / kFewestBandRows, 1) * kFewestBandRows, anchors()));
    band_ = {.metric = loss_.distance.metric,
             .size = size,
             .rows = band_rows_,
             .unit = x_.unit,
             .pitch = pitch};
    KEEL_ASSIGN_OR_RETURN(band_.centred, x_.NewRows(op_));
    KEEL_ASSIGN_OR_RETURN(band_.squares, op_.Scratch<A>(size));
    KEEL_ASSIGN_OR_RETURN(band_.near_rows, op_.Scratch<int>(size));
    KEEL_ASSIGN_OR_RETURN(band_.near_columns, op_.Scratch<int>(size));
    KEEL_ASSIGN_OR_RETURN(band_.gaps, op_.Scratch<A>(band_rows_ * pitch));
    KEEL_ASSIGN_OR_RETURN(band_.classes, GroupByLabel(op_, loss_.in.labels));
    const bool pulls = wants_gradient_ && loss_.kind != LossKind::kHardTriplets;
    if (pulls || loss_.kind == LossKind::kAllTriplets) {
      KEEL_ASSIGN_OR_RETURN(band_.weights, op_.Scratch<A>(band_rows_ * pitch));
    }
    if (pulls) {
      KEEL_ASSIGN_OR_RETURN(gradient_, x_.NewRows(op_));
      KEEL_RETURN_IF_ERROR(op_.Zero(gradient_.data, x_.rows * gradient_.width * sizeof(A)));
      band_.gradient = gradient_;
    }
    KEEL_ASSIGN_OR_RETURN(band_.origin, op_.Scratch<A>(x_.unit.width));
    if (band_.distances() && size > 0)
      KEEL_RETURN_IF_ERROR(Run(op_, FindOrigin<A>{band_}, x_.unit.width));
    KEEL_RETURN_IF_ERROR(Run(op_, Centre<A>{band_}, size, x_.unit.width));
    KEEL_ASSIGN_OR_RETURN(
        parts_, OnBackend(op_, [&](auto backend) { return backend.PrepareProducts(op_, band_); }));
    return absl::OkStatus();
  }

  template <typename Step>
  absl::Status RunSegments(const Step& step) {
    return Run(op_, step, int64_t{band_.rows} * band_.segments(), std::min(kSegment, band_.size));
  }

  // Calls body(anchors before this band) with the gaps of each band in `band_`.
  absl::Status ForBands(bool upper_half, absl::FunctionRef<absl::Status(int)> body) {
    for (int done = 0; done < anchors(); done += band_rows_) {
      band_.first = static_cast<int>(loss_.anchors.begin) + done;
      band_.rows = std::min(band_rows_, anchors() - done);
      band_.first_column = upper_half ? band_.first / kWidthAlignment * kWidthAlignment : 0;
      // A lone band is still there from the pass before.
      if (!std::exchange(measured_, band_rows_ == anchors())) {
        KEEL_RETURN_IF_ERROR(
            OnBackend(op_, [&](auto backend) { return backend.Gaps(op_, band_); }));
        if (band_.distances()) KEEL_RETURN_IF_ERROR(RunSegments(MeasureNear<A>{band_}));
      }
      KEEL_RETURN_IF_ERROR(body(done));
    }
    return absl::OkStatus();
  }

  // Adds the gradient of the band's weights: to its anchors, and if `columns` to their partners
  // too.
  absl::Status Pull(bool columns) {
    if (band_.distances() && columns)
      KEEL_RETURN_IF_ERROR(Run(op_, PullNear<A>{band_, true}, band_.columns(), band_.rows));
    return OnBackend(op_, [&](auto backend) {
      if (band_.distances()) KEEL_RETURN_IF_ERROR(backend.PullNearRows(op_, band_, parts_));
      if (columns) KEEL_RETURN_IF_ERROR(backend.Pull(op_, band_, true, parts_));
      return backend.Pull(op_, band_, false, parts_);
    });
  }

  absl::Status AllPairs() {
    ContrastiveTerms<A> step{band_, {margin(0), margin(1)}, anchors() == band_.size};
    const int64_t slots = int64_t{band_rows_} * band_.segments();
    const auto run = [&](int) {
      step.band = band_;
      return RunSegments(step);
    };
    if (!given_.present()) {
      KEEL_ASSIGN_OR_RETURN(step.partials, op_.Scratch<Totals>(slots));
      KEEL_RETURN_IF_ERROR(op_.Zero(step.partials, slots * sizeof(Totals)));
      KEEL_RETURN_IF_ERROR(ForBands(step.upper_half, run));
    }
    KEEL_RETURN_IF_ERROR(Finish(step.partials, slots));
    if (!wants_gradient_) return absl::OkStatus();
    step.mean_of = totals_;
    // A lone band skips no columns, and then the second product would only add work.
    step.upper_half &= band_rows_ < anchors();
    return ForBands(step.upper_half, [&](int done) {
      KEEL_RETURN_IF_ERROR(run(done));
      return Pull(step.upper_half);
    });
  }

  absl::Status AllTriplets() {
    KEEL_ASSIGN_OR_RETURN(Totals * partials, op_.Scratch<Totals>(anchors()));
    Positive<A>* sorted = nullptr;
    int largest = 0;
    if (!op_.device().is_cuda()) {
      for (int i = 0; i < band_.size; ++i) largest = std::max(largest, band_.classes.of[i].size);
      KEEL_ASSIGN_OR_RETURN(sorted, op_.Scratch<Positive<A>>(int64_t{band_rows_} * largest));
    }
    KEEL_RETURN_IF_ERROR(ForBands(false, [&](int done) {
      const TripletTerms<A> step{band_, margin(0), partials + done, sorted, largest};
      // Each element is visited once for each positive, and a class has several.
      KEEL_RETURN_IF_ERROR(Run(op_, step, band_.rows, int64_t{4} * band_.size, Widest::kBlock));
      return wants_gradient_ ? Pull(true) : absl::OkStatus();
    }));
    return Finish(partials, anchors());
  }

  absl::Status HardTriplets() {
    KEEL_ASSIGN_OR_RETURN(const TensorView mined, op_.Scratch(DType::kI32, {anchors(), 3}));
    KEEL_RETURN_IF_ERROR(ForBands(false, [&](int done) {
      return Run(op_, MineHardest<A>{band_, mined.Slice(0, done, anchors()).template as<int32_t>()},
                 band_.rows, band_.size, Widest::kBlock);
    }));
    return ListedTriplets({mined.Slice(1, 0, 1), mined.Slice(1, 1, 2), mined.Slice(1, 2, 3)}, true);
  }

  Operation& op_;
  const Loss& loss_;
  const bool wants_gradient_;
  Prepared<A> x_ = {};
  TensorView given_;
  Totals* totals_ = nullptr;
  A* poison_ = nullptr;
  Rows<A> gradient_ = {};  // By the prepared rows.
  Band<A> band_ = {};
  int band_rows_ = 0;
  bool measured_ = false;
  A* parts_ = nullptr;
};

}  // namespace

absl::Status ComputeLoss(Operation& op, const Loss& loss) {
  return WithAccumulator(loss.in.embeddings.dtype,
                         [&]<typename A>(A) { return Driver<A>(op, loss).Compute(); });
}

}  // namespace keel::internal::pair_gather
