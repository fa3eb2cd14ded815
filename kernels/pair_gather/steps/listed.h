// Listed pairs and triplets. A team reads the rows of one entry at a time. Bound by the caches.

#ifndef KEEL_KERNELS_PAIR_GATHER_STEPS_LISTED_H_
#define KEEL_KERNELS_PAIR_GATHER_STEPS_LISTED_H_

#include <cstdint>

#include "kernels/pair_gather/steps/classes.h"
#include "kernels/pair_gather/steps/indexing.h"
#include "kernels/pair_gather/steps/rows.h"

namespace keel::internal::pair_gather {

// The entries of a scatter of PairTerms. Pair i is entry i for its first row and `pairs` + i for
// its second.
template <typename A>
struct Pulls {
  KEEL_HOST_DEVICE void Set(int64_t i, bool used, int64_t first, int64_t second, A weight) const {
    keys[i] = used ? first : none[0];
    keys[pairs + i] = used ? second : none[1];
    partners[i] = second;
    partners[pairs + i] = first;
    weights[i] = weights[pairs + i] = weight;
  }

  uint64_t* keys = nullptr;
  int64_t* partners;
  A* weights;
  int64_t pairs;
  int64_t none[2];
};

// Writes each pair's value; or, if `pulls` is set, reads its upstream gradient from `values`.
template <typename A>
struct MeasurePairs {
  KEEL_STEP void operator()(int64_t i, Team team) const {
    int64_t at[kFaultAxes];
    const bool good = indices.Read(i, team.lane() == 0, at),
               needed = pulls.keys == nullptr || metric == Metric::kL2;
    KEEL_UNROLL
    for (int side = 0; side < 2; ++side) at[side] = picked[side] ? i : at[side];
    const A gap = good && needed
                      ? DirectGap<A>::Of(team, metric, query[at[0]], ref[at[1]], query.width)
                      : kNaN<A>;
    if (team.lane() != 0) return;
    const A sign = metric == Metric::kDot ? -1 : 1;
    if (pulls.keys == nullptr)
      return values.Store<A>(i, !good && indices.faults.skips() ? 0 : sign * gap);
    pulls.Set(i, good, at[0], at[1], sign * values.Load<A>(i) * SlopeAt(metric, gap));
  }

  Indices indices;
  bool picked[2];  // Whether a side's rows are already one for each pair.
  Rows<A> query, ref;
  Metric metric;
  AnyArray values;
  Pulls<A> pulls;
};

// An item is `per_item` entries of a loss. It writes their totals, or their pulls, or both.
template <typename A>
struct ListedTerms {
  KEEL_STEP void operator()(int64_t item, Team team) const {
    const int side = kind == ListKind::kNegative;
    const bool triplet = kind == ListKind::kTriplet;
    const A share = mean_of != nullptr ? static_cast<A>(mean_of->Share(side)) : 1;
    Totals::Side total = {};
    for (int64_t i = item * per_item; i < Min((item + 1) * per_item, indices.size); ++i) {
      int64_t at[kFaultAxes];
      const bool good = indices.Read(i, team.lane() == 0, at);
      const A gap = good ? DirectGap<A>::Of(team, metric, unit[at[0]], unit[at[1]], unit.width) : 0;
      const A other = good && triplet
                          ? DirectGap<A>::Of(team, metric, unit[at[0]], unit[at[2]], unit.width)
                          : 0;
      const A term = triplet ? gap - other + margin : side == 0 ? gap - margin : margin - gap;
      const bool active = good && term > 0;
      total.sum += active ? term : good || mined || indices.faults.skips() ? 0 : kNaN<A>;
      total.count += active;
      if (pulls.keys == nullptr || team.lane() != 0) continue;
      pulls.Set(first_pull + i, active, at[0], at[1],
                (side == 0 ? share : -share) * SlopeAt(metric, gap));
      if (triplet)
        pulls.Set(indices.size + i, active, at[0], at[2], -share * SlopeAt(metric, other));
    }
    if (partials == nullptr || team.lane() != 0) return;
    partials[item].sides[0] = side == 0 ? total : Totals::Side{};
    partials[item].sides[1] = side == 1 ? total : Totals::Side{};
  }

  ListKind kind;
  Indices indices;
  bool mined;  // Keel's own list, where -1 marks an anchor without a triplet.
  Rows<A> unit;
  Metric metric;
  A margin;
  int64_t per_item;
  Totals* partials = nullptr;
  const Totals* mean_of = nullptr;
  Pulls<A> pulls;
  int64_t first_pull = 0;
};

}  // namespace keel::internal::pair_gather

#endif  // KEEL_KERNELS_PAIR_GATHER_STEPS_LISTED_H_
