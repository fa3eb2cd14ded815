// Embeddings on their way in and out, and the sums behind a loss.
//
// Inside, every metric is a "gap" that grows as rows part: a distance, or minus a dot product. The
// gradient of a gap by row i is slope (pull y_i - y_j), where pull is 1 for distances and 0 for
// dot.

#ifndef KEEL_KERNELS_PAIR_GATHER_STEPS_ROWS_H_
#define KEEL_KERNELS_PAIR_GATHER_STEPS_ROWS_H_

#include <cmath>
#include <cstdint>
#include <limits>

#include "kernels/pair_gather/metric.h"
#include "kernels/pair_gather/steps/team.h"

namespace keel::internal::pair_gather {

// Prepared rows are padded with zeros to a multiple of this.
inline constexpr int kWidthAlignment = 32;

template <typename A>
struct Rows {
  KEEL_HOST_DEVICE A* operator[](int64_t row) const { return data + row * width; }

  A* data;
  int width;
};

template <typename A>
KEEL_HOST_DEVICE A SlopeAt(Metric metric, A gap) {
  if (metric != Metric::kL2) return metric == Metric::kDot ? 1 : 2;
  return gap == 0 ? 0 : 1 / gap;
}

// Blocks of this many keep a long sum's rounding from adding up.
inline constexpr int kTermsInSum = 1024;

// The team's sum of term(k) over [0, size).
template <typename A, typename Team, typename Term>
KEEL_HOST_DEVICE A SumInBlocks(Team team, int size, Term term) {
  A total = 0;
  for (int begin = 0; begin < size; begin += kTermsInSum) {
    A sum = 0;
    const int end = Min(begin + kTermsInSum, size);
    KEEL_SIMD(reduction(+ : sum))
    for (int k = begin + team.lane(); k < end; k += team.size()) sum += term(k);
    total += sum;
  }
  return team.Sum(total);
}

// From the differences themselves, so that nothing cancels.
template <typename A>
struct DirectGap {
  KEEL_STEP static A Of(Team team, Metric metric, const A* a, const A* b, int width) {
    const bool dot = metric == Metric::kDot;
    if constexpr (requires { Team::SquaredDistance(a, b, width); }) {
      if (metric == Metric::kL2) return std::sqrt(Team::SquaredDistance(a, b, width));
      if (!dot) return Team::SquaredDistance(a, b, width);
    }
    const A sum = SumInBlocks<A>(team, width, [&](int k) {
      const A difference = a[k] - b[k];
      return dot ? -a[k] * b[k] : difference * difference;
    });
    return metric == Metric::kL2 ? std::sqrt(sum) : sum;
  }
};

// A caller's [N, D] tensor.
struct AnyMatrix {
  KEEL_HOST_DEVICE AnyArray operator[](int64_t row) const {
    return {static_cast<char*>(first.data) + row * row_bytes, first.stride, first.dtype};
  }

  AnyArray first;
  int64_t row_bytes;
  int columns;
};

template <typename A>
inline constexpr A kSmallestNorm = 1e-12;

// Beyond this a distance could overflow, and infinite distances make no term positive.
template <typename A>
inline constexpr A kLargestSquares = std::numeric_limits<A>::max() / 64;

template <typename A>
struct Normalize {
  KEEL_STEP void operator()(int64_t i, Team team) const {
    const int64_t picked = picks ? picks.Index(i) : i;
    const AnyArray x = from[Below(picked, from_rows) ? picked : 0];
    A* y = to[i];
    KEEL_SIMD()
    for (int k = team.lane(); k < from.columns; k += team.size()) y[k] = x.Load<A>(k);
    const auto sum = [&](auto term) { return SumInBlocks<A>(team, from.columns, term); };
    A squares = sum([&](int k) { return y[k] * y[k]; }), shrink = 1, zeros = 0;
    if (!(squares < kInfinity<A>)) {
      // An element is not finite, or only the squares are too large.
      zeros = sum([&](int k) { return y[k] - y[k]; });
      if (normalize) shrink = sizeof(A) == 4 ? 0x1p-80 : 0x1p-600;
      squares = sum([&](int k) { return y[k] * shrink * (y[k] * shrink); });
    }
    const A norm = normalize ? Max(std::sqrt(squares), kSmallestNorm<A>) : 1;
    KEEL_SIMD()
    for (int k = team.lane(); k < to.width; k += team.size())
      y[k] = k < from.columns ? y[k] * shrink / norm : 0;
    if (team.lane() == 0) {
      norms[i] = norm / shrink;
      poison[i] = !normalize && squares > kLargestSquares<A> ? kNaN<A> : zeros;
    }
  }

  AnyMatrix from;
  int64_t from_rows;
  AnyArray picks;  // If set, the row of `from` behind each. Others report those out of range.
  Rows<A> to;
  A* norms;
  A* poison;  // NaN for a row that is not finite or too long, and otherwise 0.
  bool normalize;
};

// The sums and counts of positive terms, for each side of a loss.
struct Totals {
  KEEL_HOST_DEVICE double Share(int side) const {
    return sides[side].count > 0 ? 1 / sides[side].count : 0;
  }

  struct Side {
    double sum, count;
  } sides[2];
};

// One item, which adds up partial totals and writes the loss.
template <typename A>
struct Conclude {
  KEEL_STEP void operator()(int64_t, Team team) const {
    Totals sum = {};
    double loss = 0;
    const double nan = team.Sum(SumOf(team, rows, [&](int64_t i) { return poison[i]; }));
    KEEL_UNROLL
    for (int side = 0; side < 2; ++side) {
      sum.sides[side] = {
          team.Sum(SumOf(team, count, [&](int64_t i) { return partials[i].sides[side].sum; })) +
              nan,
          team.Sum(SumOf(team, count, [&](int64_t i) { return partials[i].sides[side].count; }))};
      loss += sum.sides[side].sum * sum.Share(side);
    }
    if (team.lane() != 0) return;
    *total = sum;
    *all_poison = static_cast<A>(nan);
    if (loss_out) loss_out.Store(0, static_cast<A>(loss));
  }

  template <typename Team, typename Term>
  KEEL_HOST_DEVICE static double SumOf(Team team, int64_t size, Term term) {
    double sum = 0;
    for (int64_t i = team.lane(); i < size; i += team.size()) sum += term(i);
    return sum;
  }

  const Totals* partials;
  int64_t count;
  const A* poison;
  int64_t rows;
  Totals* total;
  A* all_poison;
  AnyArray loss_out;
};

// Takes a gradient by the prepared rows back through Normalize.
template <typename A>
struct Denormalize {
  KEEL_STEP void operator()(int64_t i, Team team) const {
    const A *g = gradient[i], *y = unit[i];
    const A along = SumInBlocks<A>(team, unit.width, [&](int k) { return g[k] * y[k]; });
    const bool projects = normalize && norms[i] > kSmallestNorm<A>;
    A factor = (upstream ? upstream.Load<A>(0) : 1) / norms[i] + (poison ? *poison : 0);
    if (mean_of != nullptr) factor *= static_cast<A>(mean_of->Share(0));
    const AnyArray out = to[i];
    KEEL_SIMD()
    for (int k = team.lane(); k < to.columns; k += team.size())
      out.Store<A>(k, (projects ? g[k] - along * y[k] : g[k]) * factor);
  }

  Rows<A> gradient, unit;
  const A* norms;
  bool normalize;
  AnyMatrix to;
  AnyArray upstream;
  const Totals* mean_of = nullptr;  // If the gradient is still that of a sum.
  const A* poison = nullptr;
};

}  // namespace keel::internal::pair_gather

#endif  // KEEL_KERNELS_PAIR_GATHER_STEPS_ROWS_H_
