// TripletTerms::CountOneByOne in N log N for each anchor, not N^2.
//
// A term grows with the positive's gap, also as it is rounded. So among sorted positives those that
// count against a negative are a tail, and a binary search finds exactly the same terms.

#ifndef KEEL_KERNELS_PAIR_GATHER_CPU_SORTED_TRIPLETS_H_
#define KEEL_KERNELS_PAIR_GATHER_CPU_SORTED_TRIPLETS_H_

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "kernels/pair_gather/steps/band.h"

namespace keel::internal::pair_gather {

template <typename A>
Totals::Side CountBySorting(const TripletTerms<A>& step, int64_t r) {
  const Band<A>& band = step.band;
  const Membership m = band.classes.of[band.first + r];
  const int positives = m.size - 1;
  A *gaps = band.Gaps(r), *weights = band.Weights(r);
  // The last entry takes the negatives that no positive counts against.
  Positive<A>* sorted = step.sorted + r * step.largest_class;
  for (int k = 0; k < positives; ++k) {
    const int row = band.classes.Positive(m, k);
    // A NaN has no place in an order, and has spoilt the loss already.
    sorted[k] = {std::isnan(weights[row]) ? 0 : weights[row], row, 0};
  }
  sorted[positives] = {};
  std::sort(sorted, sorted + positives,
            [](const Positive<A>& a, const Positive<A>& b) { return a.gap < b.gap; });

  // Many searches go in step, so that none waits for its own loads.
  constexpr int kSearches = 64;
  Totals::Side total = {};
  for (int j = 0; j < band.size;) {
    int rows[kSearches], first[kSearches] = {}, count = 0;
    A far[kSearches];
    for (; j < band.size && count < kSearches; ++j) {
      rows[count] = j;
      far[count] = band.Unmarked(gaps[j]);
      count += far[count] < kInfinity<A>;  // The class itself is at infinity.
    }
    for (int left = positives + 1; left > 1; left -= left / 2) {
      const int half = left / 2;
      for (int i = 0; i < count; ++i)
        first[i] += half * !(sorted[first[i] + half - 1].gap - far[i] + step.margin > 0);
    }
    for (int i = 0; i < count; ++i) {
      const int terms = positives - first[i];
      ++sorted[first[i]].negatives;
      weights[rows[i]] = static_cast<A>(-terms);
      total.sum -= terms * static_cast<double>(far[i]);
    }
  }
  int negatives = 0;
  for (int k = 0; k < positives; ++k) {
    negatives += sorted[k].negatives;
    total.sum += negatives * (static_cast<double>(sorted[k].gap) + step.margin);
    total.count += negatives;
    weights[sorted[k].row] = static_cast<A>(negatives) * SlopeAt(band.metric, sorted[k].gap);
  }
  return total;
}

}  // namespace keel::internal::pair_gather

#endif  // KEEL_KERNELS_PAIR_GATHER_CPU_SORTED_TRIPLETS_H_
