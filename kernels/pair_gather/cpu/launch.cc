// The primitives on the CPU.

#include <algorithm>
#include <numeric>

#include "guards/status_macros.h"
#include "kernels/common/layout.h"
#include "kernels/pair_gather/backends.h"
#include "kernels/pair_gather/cpu/kernels.h"

namespace keel::internal::pair_gather {

namespace {

// An upper bound on how often any key below `rows` occurs, from counts of their hashes.
absl::StatusOr<int64_t> MostRepeats(Operation& op, const uint64_t* keys, int64_t size,
                                    int64_t rows) {
  constexpr int kParts = 8;
  const int64_t part = CeilDiv(size, kParts);
  const int bits = std::clamp<int>(std::bit_width<uint64_t>(part / 16), 1, 20);
  KEEL_ASSIGN_OR_RETURN(uint32_t* all_counts, op.Scratch<uint32_t>(kParts << bits));
  int64_t most[kParts] = {};
  KEEL_RETURN_IF_ERROR(
      op.ForRanges(kParts, kCpuTaskElements / part + 1, [&](int64_t begin, int64_t end, int) {
        for (int64_t i = begin; i < end; ++i) {
          uint32_t* counts = all_counts + (i << bits);
          std::fill_n(counts, 1 << bits, 0);
          for (int64_t k = i * part, last = std::min(k + part, size); k < last; ++k)
            counts[keys[k] * 0x9E3779B97F4A7C15 >> (64 - bits)] +=
                keys[k] < static_cast<uint64_t>(rows);
          most[i] = *std::max_element(counts, counts + (1 << bits));
        }
      }));
  return std::accumulate(most, most + kParts, int64_t{0});
}

// Sums each run of equal keys in f64, and stores it in its row of `out`.
template <typename Terms>
absl::Status SumRunsInF64(Operation& op, const Sorted& sorted, int64_t size, const Terms& terms,
                          const AnyArray& out) {
  constexpr int64_t kColumns = 128;
  const int64_t width = terms.width, grain = kCpuTaskElements / std::max<int64_t>(width, 1);
  return op.ForRanges(size, grain, [&](int64_t begin, int64_t end, int) {
    for (int64_t first = begin; first < end; ++first) {
      const uint64_t key = sorted.keys[first];
      if (first > 0 && sorted.keys[first - 1] == key) continue;
      for (int64_t column = 0; column < width; column += kColumns) {
        const int64_t count = std::min(kColumns, width - column);
        double sums[kColumns];
        std::fill_n(sums, count, 0);
        for (int64_t i = first; i < size && sorted.keys[i] == key; ++i) {
          for (int64_t k = 0; k < count; ++k) sums[k] += terms(sorted.order[i], key, column + k);
        }
        for (int64_t k = 0; k < count; ++k) {
          out.Store(static_cast<int64_t>(key) * width + column + k,
                    static_cast<typename Terms::Value>(sums[k]));
        }
      }
    }
  });
}

}  // namespace

using OnCpu = Primitives<false>;

template <>
absl::StatusOr<Sorted> OnCpu::Sort(Operation& op, uint64_t* keys, int64_t size, int /*bits*/) {
  KEEL_ASSIGN_OR_RETURN(uint32_t* order, op.Scratch<uint32_t>(size));
  KEEL_ASSIGN_OR_RETURN(uint64_t* sorted, op.Scratch<uint64_t>(size));
  std::iota(order, order + size, 0);
  std::stable_sort(order, order + size, [&](uint32_t a, uint32_t b) { return keys[a] < keys[b]; });
  std::transform(order, order + size, sorted, [&](uint32_t i) { return keys[i]; });
  return Sorted{sorted, order};
}

template <>
absl::Status OnCpu::Offsets(Operation& /*op*/, ListKind kind, const Classes& classes,
                            int64_t* offsets) {
  offsets[0] = 0;
  for (int i = 0; i < classes.rows; ++i)
    offsets[i + 1] = CappedSum{}(offsets[i], EntriesOf(kind, classes, i));
  return absl::OkStatus();
}

// Each thread owns a range of the target and reads all keys, which is cheaper than sorting them.
template <>
template <typename Terms>
absl::Status OnCpu::Scatter(Operation& op, uint64_t* keys, int64_t size, const Terms& terms,
                            int64_t rows, const TensorView& target) {
  using A = typename Terms::Value;
  const auto add_to = [&]<typename Sum>(const TensorView& sums, Sum) {
    KEEL_RETURN_IF_ERROR(FillWithZeros(op, sums));
    const int64_t owners =
        std::min<int64_t>(op.pool().threads(), size * terms.width / kCpuTaskElements + 1);
    return op.ForRanges(rows, CeilDiv(rows, owners), [&](int64_t begin, int64_t end, int) {
      ScatterRange(keys, size, terms, begin, end, sums.as<Sum>());
    });
  };
  KEEL_ASSIGN_OR_RETURN(const int64_t repeats, sizeof(A) == 4 && size > kMostRepeatsInF32
                                                   ? MostRepeats(op, keys, size, rows)
                                                   : 0);
  if (repeats <= kMostRepeatsInF32) {
    KEEL_ASSIGN_OR_RETURN(const TensorView sums, DenseOutput(op, target, DTypeOf<A>()));
    KEEL_RETURN_IF_ERROR(add_to(sums, A{}));
    return Convert(op, target, sums);
  }
  const AnyArray out{target.data, 1, target.dtype};
  if (size < std::min<int64_t>(target.size() / kElementsPerSortedEntry, UINT32_MAX)) {
    KEEL_ASSIGN_OR_RETURN(const Sorted sorted, Sort(op, keys, size, 64));
    KEEL_RETURN_IF_ERROR(FillWithZeros(op, target));
    const uint64_t* dropped =
        std::lower_bound(sorted.keys, sorted.keys + size, static_cast<uint64_t>(rows));
    return SumRunsInF64(op, sorted, dropped - sorted.keys, terms, out);
  }
  KEEL_ASSIGN_OR_RETURN(const TensorView sums, op.Scratch(DType::kF64, target.shape));
  KEEL_RETURN_IF_ERROR(add_to(sums, double{}));
  return op.ForRanges(sums.size(), kCpuTaskElements, [&](int64_t begin, int64_t end, int) {
    for (int64_t i = begin; i < end; ++i) out.Store(i, static_cast<A>(sums.as<double>()[i]));
  });
}

template <>
template <typename A>
absl::StatusOr<A*> OnCpu::PrepareProducts(Operation& op, Band<A>& band) {
  const int width = band.centred.width, panels = CeilDiv(band.size, kWidthAlignment);
  KEEL_ASSIGN_OR_RETURN(band.panels, op.Scratch<A>(int64_t{panels} * width * kWidthAlignment));
  KEEL_RETURN_IF_ERROR(op.ForRanges(
      panels, kCpuTaskElements / kWidthAlignment / width, [&](int64_t begin, int64_t end, int) {
        for (int64_t j = begin * kWidthAlignment; j < end * kWidthAlignment; ++j) {
          A* column =
              band.panels + j / kWidthAlignment * width * kWidthAlignment + j % kWidthAlignment;
          for (int64_t k = 0; k < width; ++k)
            column[k * kWidthAlignment] = j < band.size ? band.centred[j][k] : 0;
        }
      }));
  return nullptr;
}

template <>
template <typename A>
absl::Status OnCpu::Gaps(Operation& op, const Band<A>& band) {
  const int first = band.first_column / kWidthAlignment;
  return op.ForRanges(
      CeilDiv(band.size, kWidthAlignment) - first, 2, [&](int64_t begin, int64_t end, int) {
        GapsOfPanels(band, first + static_cast<int>(begin), first + static_cast<int>(end));
      });
}

template <>
template <typename A>
absl::Status OnCpu::PullNearRows(Operation& op, const Band<A>& band, A* /*parts*/) {
  return Run(op, PullNear<A>{band, false}, band.rows, band.size);
}

template <>
template <typename A>
absl::Status OnCpu::Pull(Operation& op, const Band<A>& band, bool by_column, A* /*parts*/) {
  const int rows = by_column ? band.columns() : band.rows;
  // A band of a large batch has few rows, and every thread should get some.
  const int share = RoundUp(CeilDiv(rows, op.pool().threads()), kTileRows);
  return op.ForRanges(rows, by_column ? kPullRows : std::min(share, kPullRows),
                      [&](int64_t begin, int64_t end, int) {
                        PullRange(band, by_column, static_cast<int>(begin), static_cast<int>(end));
                      });
}

KEEL_INSTANTIATE_PRIMITIVES(OnCpu, float);
KEEL_INSTANTIATE_PRIMITIVES(OnCpu, double);

}  // namespace keel::internal::pair_gather
