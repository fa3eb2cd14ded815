// Turns the callers' tensors into what the steps take. Shared by all operations of this package.

#ifndef KEEL_KERNELS_PAIR_GATHER_ARGUMENTS_H_
#define KEEL_KERNELS_PAIR_GATHER_ARGUMENTS_H_

#include <cstdint>
#include <initializer_list>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "guards/fault.h"
#include "guards/operation.h"
#include "guards/status_macros.h"
#include "kernels/pair_gather/backends.h"

namespace keel::internal::pair_gather {

// Rows and columns are counted in 32 bits.
inline constexpr int64_t kMaxExtent = 1 << 30;

// The hint for a site whose limits are the shape of a matrix, or of the pairs of two sets of rows.
std::string MatrixHint(const Fault& fault);
// For a lookup of rows, which is seldom about a batch.
std::string ShapeHint(const Fault& fault);
// That the indices may be a whole batch's and `what` one part's, where that fits.
std::string PartHint(const Fault& fault, const char* what);

// Checks that the lists are indices of one shape.
absl::Status CheckIndices(const Operation& op, std::initializer_list<Argument> lists);

// `site` needs only its kind, limits and wraps.
absl::StatusOr<Indices> MakeIndices(Operation& op, std::initializer_list<TensorView> lists,
                                    FaultSite site);

absl::Status CheckEmbeddings(const Operation& op, const Argument& embeddings,
                             const DistanceOptions& options);

absl::StatusOr<Classes> GroupByLabel(Operation& op, const TensorView& labels);

AnyMatrix AsMatrix(const TensorView& view);

// Embeddings as dense, padded and (if asked) normalised accumulators.
template <typename A>
struct Prepared {
  // All rows, or the `count` that `picks` lists.
  static absl::StatusOr<Prepared> From(Operation& op, const TensorView& embeddings, bool normalize,
                                       const AnyArray& picks = {}, int64_t count = 0) {
    const int64_t rows = picks ? count : embeddings.shape[0];
    Normalize<A> step{.from = AsMatrix(embeddings),
                      .from_rows = embeddings.shape[0],
                      .picks = picks,
                      .normalize = normalize};
    step.to.width = RoundUp(std::max(step.from.columns, 1), kWidthAlignment);
    KEEL_ASSIGN_OR_RETURN(step.to.data, op.Scratch<A>(rows * step.to.width));
    KEEL_ASSIGN_OR_RETURN(step.norms, op.Scratch<A>(rows));
    KEEL_ASSIGN_OR_RETURN(step.poison, op.Scratch<A>(rows));
    KEEL_RETURN_IF_ERROR(Run(op, step, rows, step.to.width));
    return Prepared{step.to, rows, step.norms, step.poison, normalize};
  }

  // Workspace shaped like the prepared rows.
  absl::StatusOr<Rows<A>> NewRows(Operation& op) const {
    KEEL_ASSIGN_OR_RETURN(A * data, op.Scratch<A>(rows * unit.width));
    return Rows<A>{data, unit.width};
  }

  // The gradient by these rows from entries [first, first + count) of `pulls`, whose partners are
  // in `other`.
  absl::StatusOr<Rows<A>> SumPulls(Operation& op, const Pulls<A>& pulls, int64_t first,
                                   int64_t count, const Prepared& other, Metric metric) const {
    KEEL_ASSIGN_OR_RETURN(const Rows<A> gradient, NewRows(op));
    const PairTerms<A> terms{
        unit.data,  other.unit.data,       pulls.weights + first, pulls.partners + first,
        unit.width, metric != Metric::kDot};
    KEEL_RETURN_IF_ERROR(OnBackend(op, [&](auto backend) {
      return backend.Scatter(op, pulls.keys + first, count, terms, rows,
                             TensorView(gradient.data, {rows, unit.width}, op.device()));
    }));
    return gradient;
  }

  // The step that writes `gradient`, by the prepared rows, as the gradient by the embeddings.
  Denormalize<A> Backward(Rows<A> gradient, const TensorView& to) const {
    return {gradient, unit, norms, normalize, AsMatrix(to)};
  }

  Rows<A> unit;
  int64_t rows;
  const A *norms, *poison;
  bool normalize;
};

template <typename A>
absl::StatusOr<Pulls<A>> NewPulls(Operation& op, int64_t pairs, int64_t first_rows,
                                  int64_t second_rows) {
  Pulls<A> pulls{.pairs = pairs, .none = {first_rows, second_rows}};
  KEEL_ASSIGN_OR_RETURN(pulls.keys, op.Scratch<uint64_t>(2 * pairs));
  KEEL_ASSIGN_OR_RETURN(pulls.partners, op.Scratch<int64_t>(2 * pairs));
  KEEL_ASSIGN_OR_RETURN(pulls.weights, op.Scratch<A>(2 * pairs));
  return pulls;
}

}  // namespace keel::internal::pair_gather

#endif  // KEEL_KERNELS_PAIR_GATHER_ARGUMENTS_H_
