// Losses over all pairs, a band of anchors at a time.
//
// One matrix product gives the band's gaps to every row. A step turns them into terms and into
// weights W, and two more products give the gradient: sum_j W_ij (pull y_i - y_j) for the anchors,
// and its transpose for the other rows.
//
// Distances come from |a|^2 + |b|^2 - 2 a.b, which cancels for "near" rows. Those are marked by the
// sign bit of their gap, and both their distance and their gradient are redone from differences.
// Rows are first moved to an origin among them, which keeps near pairs rare even when all
// embeddings share a direction.

#ifndef KEEL_KERNELS_PAIR_GATHER_STEPS_BAND_H_
#define KEEL_KERNELS_PAIR_GATHER_STEPS_BAND_H_

#include <cmath>
#include <cstdint>

#include "kernels/pair_gather/steps/classes.h"
#include "kernels/pair_gather/steps/rows.h"

namespace keel::internal::pair_gather {

// Many threads may set one flag at once.
KEEL_HOST_DEVICE void SetFlag(int& flag) {
#ifdef __CUDA_ARCH__
  *static_cast<volatile int*>(&flag) = 1;
#else
  // Storing each time would send its cache line to and fro between cores.
  if (__atomic_load_n(&flag, __ATOMIC_RELAXED) == 0) __atomic_store_n(&flag, 1, __ATOMIC_RELAXED);
#endif
}

// A pair is near if its squared distance is under this part of |a|^2 + |b|^2. At the threshold the
// product has lost 7 bits, which leaves the distance good to about 1e-5.
inline constexpr double kNearRatio = 1.0 / 128;

// A step that takes a row in parts takes this many columns in each.
inline constexpr int kSegment = 1024;

template <typename A>
struct Band {
  KEEL_HOST_DEVICE bool distances() const { return metric != Metric::kDot; }
  KEEL_HOST_DEVICE int columns() const { return size - first_column; }
  KEEL_HOST_DEVICE int segments() const { return CeilDiv(size, kSegment); }
  KEEL_HOST_DEVICE A* Gaps(int64_t r) const { return gaps + r * pitch; }
  KEEL_HOST_DEVICE A* Weights(int64_t r) const { return weights + r * pitch; }
  KEEL_HOST_DEVICE A Unmarked(A gap) const { return distances() ? std::fabs(gap) : gap; }

  // The gap of the band's row r and row j, from their centred product and `both` their squares.
  KEEL_HOST_DEVICE A FromProduct(int r, int j, A product, A both) const {
    if (!distances()) return -product;
    const A squared = both - 2 * product;
    // A NaN is not worth redoing.
    if (!(squared <= both * static_cast<A>(kNearRatio)))
      return metric == Metric::kL2 ? std::sqrt(squared) : squared;
    if (first + r == j) return 0;
    SetFlag(near_rows[first + r]);
    SetFlag(near_columns[j]);
    return -1;
  }

  Metric metric;
  int size;              // N
  int first = 0, rows;   // The anchors.
  int first_column = 0;  // Columns before it are skipped. A multiple of kWidthAlignment.
  Rows<A> unit, centred, gradient;
  A* origin;
  A* squares;  // Of the centred rows.
  Classes classes;
  int64_t pitch;
  A *gaps, *weights;
  int *near_rows, *near_columns;  // Flags that spare most rows the search for marks.
  A* panels = nullptr;            // CPU: the centred rows as [N / 32][width][32].
};

// An item is a coordinate. Its origin is the median of five rows, which a stray row cannot move,
// rounded to a power of two near their spread. So round numbers stay round, and their ties exact.
template <typename A>
struct FindOrigin {
  KEEL_STEP void operator()(int64_t k, Team) const {
    A sorted[5];
    KEEL_UNROLL
    for (int i = 0; i < 5; ++i) {
      const A value = band.unit[int64_t{band.size} * i / 5][k];
      sorted[i] = std::isfinite(value) ? value : 0;
      KEEL_UNROLL
      for (int j = i; j > 0; --j) {
        const A larger = Max(sorted[j - 1], sorted[j]);
        sorted[j - 1] = Min(sorted[j - 1], sorted[j]);
        sorted[j] = larger;
      }
    }
    // Only the spread's exponent.
    using Bits = std::conditional_t<sizeof(A) == 4, uint32_t, uint64_t>;
    const A grid =
        BitCast<A>(BitCast<Bits>(sorted[3] - sorted[1]) & BitCast<Bits>(A{kInfinity<A>}));
    band.origin[k] = grid > 0 ? std::rint(sorted[2] / grid) * grid : sorted[2];
  }

  Band<A> band;
};

template <typename A>
struct Centre {
  KEEL_STEP void operator()(int64_t i, Team team) const {
    const A *y = band.unit[i], *origin = band.origin;
    A* centred = band.centred[i];
    const bool moves = band.distances();
    const A sum = SumInBlocks<A>(team, band.unit.width, [&](int k) {
      centred[k] = moves ? y[k] - origin[k] : y[k];
      return centred[k] * centred[k];
    });
    if (team.lane() != 0) return;
    band.squares[i] = sum;
    band.near_rows[i] = band.near_columns[i] = 0;
  }

  Band<A> band;
};

// An item is a segment of one anchor.
template <typename A>
struct MeasureNear {
  KEEL_STEP void operator()(int64_t item, Team team) const {
    const int r = static_cast<int>(item / band.segments()),
              segment = static_cast<int>(item % band.segments());
    if (band.near_rows[band.first + r] == 0) return;
    const int start = Max(segment * kSegment, band.first_column);
    A* gaps = band.Gaps(r) + start;
    team.Where(
        Min((segment + 1) * kSegment, band.size) - start,
        [&](int j) { return std::signbit(gaps[j]); },
        [&](int j) {
          const A gap = DirectGap<A>::Of(team, band.metric, band.unit[band.first + r],
                                         band.unit[start + j], band.unit.width);
          if (j % team.size() == team.lane()) gaps[j] = -gap;  // The member that tested it.
        });
  }

  Band<A> band;
};

// Adds the gradient of near pairs. Columns go first; the pass over rows then clears their weights.
// With `parts`, [split][row][width], an item is one split of a row's columns, and writes its part.
template <typename A>
struct PullNear {
  KEEL_STEP void operator()(int64_t item, Team team) const {
    const int64_t line = by_column ? item : item % band.rows,
                  own = (by_column ? band.first_column : band.first) + line;
    if ((by_column ? band.near_columns : band.near_rows)[own] == 0) return;
    const int width = band.unit.width, depth = by_column ? band.rows : band.columns(),
              start = parts != nullptr ? static_cast<int>(item / band.rows) * split_depth : 0;
    A* gradient = parts != nullptr ? parts + item * width : band.gradient[own];
    for (int d = team.lane(); d < width && parts != nullptr; d += team.size()) gradient[d] = 0;
    const auto at = [&](int k) {
      return band.first_column +
             (by_column ? k * band.pitch + line : line * band.pitch + start + k);
    };
    team.Where(
        parts != nullptr ? Min(split_depth, depth - start) : depth,
        [&](int k) { return std::signbit(band.gaps[at(k)]); },
        [&](int k) {
          const A weight = band.weights[at(k)], *y = band.unit[own],
                  *other = band.unit[(by_column ? band.first : band.first_column) + start + k];
          KEEL_SIMD()
          for (int d = team.lane(); d < width; d += team.size())
            gradient[d] += weight * (y[d] - other[d]);
          team.Sync();
          if (!by_column && team.lane() == 0) band.weights[at(k)] = 0;
        });
  }

  Band<A> band;
  bool by_column;
  A* parts = nullptr;
  int split_depth = 0;
};

// An item is a segment of one anchor. It adds to its totals; or given `mean_of`, writes
// weights.
template <typename A>
struct ContrastiveTerms {
  KEEL_STEP void operator()(int64_t item, Team team) const {
    const int r = static_cast<int>(item / band.segments()), anchor = band.first + r;
    const int start = static_cast<int>(item % band.segments()) * kSegment,
              end = Min(start + kSegment, band.size);
    const A *gaps = band.Gaps(r), positive = margins[0], negative = margins[1];
    const int *labels = band.classes.ids, label = labels[anchor];
    const bool marked = band.distances();
    const int first = upper_half ? anchor : 0;
    if (mean_of != nullptr) {
      // Pair (j, i) pulls row i just as (i, j) does.
      const A attract = static_cast<A>(2 * mean_of->Share(0)),
              repel = static_cast<A>(-2 * mean_of->Share(1));
      A* weights = band.Weights(r);
      const Metric metric = band.metric;
      KEEL_SIMD()
      for (int j = Max(start, band.first_column) + team.lane(); j < end; j += team.size()) {
        const A gap = marked ? std::fabs(gaps[j]) : gaps[j];
        const A share = labels[j] == label ? (gap > positive && j != anchor ? attract : 0)
                                           : (gap < negative ? repel : 0);
        weights[j] = j < first ? 0 : share * SlopeAt(metric, gap);
      }
      return;
    }
    A same_sum = 0, same_count = 0, other_sum = 0, other_count = 0;
    KEEL_SIMD(reduction(+ : same_sum, same_count, other_sum, other_count))
    for (int j = Max(start, first) + team.lane(); j < end; j += team.size()) {
      const A gap = marked ? std::fabs(gaps[j]) : gaps[j];
      const A same = labels[j] == label && j != anchor ? gap - positive : 0,
              other = labels[j] != label ? negative - gap : 0;
      same_sum += same > 0 ? same : 0;
      same_count += same > 0 ? A{1} : 0;
      other_sum += other > 0 ? other : 0;
      other_count += other > 0 ? A{1} : 0;
    }
    const A sums[] = {team.Sum(same_sum), team.Sum(same_count), team.Sum(other_sum),
                      team.Sum(other_count)};
    KEEL_UNROLL
    for (int side = 0; side < 2 && team.lane() == 0; ++side) {
      partials[item].sides[side].sum += sums[2 * side] * (upper_half ? 2 : 1);
      partials[item].sides[side].count += sums[2 * side + 1] * (upper_half ? 2 : 1);
    }
  }

  Band<A> band;
  A margins[2];
  bool upper_half;  // Takes each pair with j > i in place of its mirror image too.
  Totals* partials;
  const Totals* mean_of;
};

// From this size of class on, the CPU sorts an anchor's positives, and each negative searches them.
inline constexpr int kLeastSortedClass = 64;

template <typename A>
struct Positive {
  A gap;
  int row, negatives;
};

// An item is an anchor, which meets its positives one at a time. The weights are those of the sum.
template <typename A>
struct TripletTerms {
  KEEL_STEP void operator()(int64_t r, Team team) const {
    SetClassAside(r, team);
    Finish(r, team, CountOneByOne(r, team));
  }

  KEEL_STEP void SetClassAside(int64_t r, Team team) const {
    const Classes& classes = band.classes;
    const Membership m = classes.of[band.first + r];
    A *gaps = band.Gaps(r), *weights = band.Weights(r);
    const bool marked = band.distances();
    const int size = band.size;
    KEEL_SIMD()
    for (int j = team.lane(); j < size; j += team.size()) weights[j] = 0;
    team.Sync();
    // A member's gap waits in its weight, and an infinite one keeps it from counting as a negative.
    for (int k = team.lane(); k < m.size; k += team.size()) {
      const uint32_t j = classes.order[m.begin + k];
      weights[j] = k == m.place ? 0 : band.Unmarked(gaps[j]);
      gaps[j] = marked ? std::copysign(kInfinity<A>, gaps[j]) : kInfinity<A>;
    }
    team.Sync();
  }

  // Leaves the positives' weights, and minus each negative's count of terms.
  KEEL_STEP Totals::Side CountOneByOne(int64_t r, Team team) const {
    const Classes& classes = band.classes;
    const Membership m = classes.of[band.first + r];
    A *gaps = band.Gaps(r), *weights = band.Weights(r);
    const bool marked = band.distances();
    const int size = band.size;
    Totals::Side total = {};
    for (int k = 0; k < m.size - 1; ++k) {
      const int positive = classes.Positive(m, k);
      // Only one member touches each weight from here on.
      const bool owner = positive % team.size() == team.lane();
      const A gap = team.Sum(owner ? weights[positive] : 0), offset = margin;
      A sum = 0, count = 0;
      KEEL_SIMD(reduction(+ : sum, count))
      for (int j = team.lane(); j < size; j += team.size()) {
        const A term = gap - (marked ? std::fabs(gaps[j]) : gaps[j]) + offset,
                active = term > 0 ? A{1} : 0;
        sum += term > 0 ? term : 0;
        count += active;
        weights[j] -= active;
      }
      count = team.Sum(count);
      total = {total.sum + sum, total.count + count};
      if (owner) weights[positive] = count * SlopeAt(band.metric, gap);
    }
    return total;
  }

  KEEL_STEP void Finish(int64_t r, Team team, Totals::Side total) const {
    A *gaps = band.Gaps(r), *weights = band.Weights(r);
    const int size = band.size;
    const Metric metric = band.metric;
    KEEL_SIMD()
    for (int j = team.lane(); j < size; j += team.size()) {
      const A gap = std::fabs(gaps[j]);
      weights[j] *= gap == kInfinity<A> ? 1 : SlopeAt(metric, gap);
    }
    total.sum = team.Sum(total.sum);
    if (team.lane() == 0) partials[r] = {{total, {}}};
  }

  Band<A> band;
  A margin;
  Totals* partials;
  Positive<A>* sorted = nullptr;  // CPU: room to sort, [rows][largest_class].
  int largest_class = 0;
};

// Writes each anchor's hardest triplet, with -1 for a missing positive or negative.
template <typename A>
struct MineHardest {
  KEEL_STEP void operator()(int64_t r, Team team) const {
    const int anchor = band.first + static_cast<int>(r), size = band.size;
    const A* gaps = band.Gaps(r);
    const int *labels = band.classes.ids, label = labels[anchor];
    const bool marked = band.distances();
    if (team.lane() == 0) triplets[3 * r] = anchor;
    for (int negative = 0; negative < 2; ++negative) {
      // The hardest has the least score.
      const auto score = [&](int j) {
        const A gap = marked ? std::fabs(gaps[j]) : gaps[j];
        return negative != 0 ? (labels[j] != label ? gap : kInfinity<A>)
                             : (labels[j] == label && j != anchor ? -gap : kInfinity<A>);
      };
      A least = kInfinity<A>;
      KEEL_SIMD(reduction(min : least))
      for (int j = team.lane(); j < size; j += team.size()) least = Min(least, score(j));
      least = team.Least(least);
      int first = size;
      KEEL_SIMD(reduction(min : first))
      for (int j = team.lane(); j < size; j += team.size())
        first = Min(first, score(j) == least ? j : size);
      first = team.Least(first);
      if (team.lane() == 0) triplets[3 * r + 1 + negative] = least == kInfinity<A> ? -1 : first;
    }
  }

  Band<A> band;
  int32_t* triplets;
};

// GPUs split a product's depth between blocks. An item is one element of its result.
template <typename A>
struct AddSplits {
  KEEL_STEP void operator()(int64_t i, Team) const {
    if (only_rows != nullptr && only_rows[i / width] == 0) return;
    A sum = to[i];
    for (int split = 0; split < splits; ++split) sum += parts[split * size + i];
    to[i] = sum;
  }

  const A* parts;
  int splits;
  int64_t size;
  A* to;
  const int* only_rows = nullptr;  // Flags for rows of `width`, if not all have parts.
  int width = 0;
};

}  // namespace keel::internal::pair_gather

#endif  // KEEL_KERNELS_PAIR_GATHER_STEPS_BAND_H_
