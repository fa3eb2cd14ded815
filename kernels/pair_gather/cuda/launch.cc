// The primitives on CUDA.

#include <algorithm>
#include <bit>
#include <limits>

#include "guards/status_macros.h"
#include "kernels/common/layout.h"
#include "kernels/pair_gather/backends.h"
#include "kernels/pair_gather/cuda/kernels.h"

namespace keel::internal::pair_gather {
namespace {

template <typename Terms>
absl::Status SumLevels(Operation& op, SumRuns<Terms> level) {
  using A = typename Terms::Value;
  const int64_t chunks = CeilDiv(level.size, SumRuns<Terms>::kChunk), width = level.terms.width;
  if (chunks <= 1) return LaunchStep(op, level, chunks * width);
  KEEL_ASSIGN_OR_RETURN(level.next_keys, op.Scratch<uint64_t>(2 * chunks));
  KEEL_ASSIGN_OR_RETURN(level.next_sums, op.Scratch<A>(2 * chunks * width));
  KEEL_RETURN_IF_ERROR(LaunchStep(op, level, chunks * width));
  return SumLevels(op, SumRuns<ArrayTerms<A>>{{{level.next_sums, 1, DTypeOf<A>()}, width},
                                              level.next_keys,
                                              nullptr,
                                              2 * chunks,
                                              level.none,
                                              level.target});
}

int64_t WantedBlocks(const Operation& op) {
  return int64_t{op.limits().multiprocessors} * kProductBlocksPerMultiprocessor();
}

int64_t PartsSize(const Operation& op) { return WantedBlocks(op) * kTile * kTile; }

}  // namespace

using OnCuda = Primitives<true>;

template <>
absl::StatusOr<Sorted> OnCuda::Sort(Operation& op, uint64_t* keys, int64_t size, int bits) {
  constexpr int64_t kMost = std::numeric_limits<uint32_t>::max();
  if (size > kMost)
    return op.Invalid("there are ", size, " entries to add up; a GPU takes at most ", kMost,
                      " in one call.");
  uint64_t* key_buffers[2] = {keys};
  uint32_t* order[2] = {};
  KEEL_ASSIGN_OR_RETURN(key_buffers[1], op.Scratch<uint64_t>(size));
  KEEL_ASSIGN_OR_RETURN(order[0], op.Scratch<uint32_t>(size));
  KEEL_ASSIGN_OR_RETURN(order[1], op.Scratch<uint32_t>(size));
  KEEL_RETURN_IF_ERROR(
      op.Launch(GetIotaKernel(), {CeilDiv(size, kStepThreads), kStepThreads}, order[0], size));
  size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    return op.FromCuda(SortWithCub(scratch, bytes, key_buffers, order, size, std::max(bits, 1),
                                   op.context().stream()),
                       "sorting");
  };
  KEEL_RETURN_IF_ERROR(sort(nullptr));
  KEEL_ASSIGN_OR_RETURN(char* scratch, op.Scratch<char>(std::max<int64_t>(bytes, 1)));
  KEEL_RETURN_IF_ERROR(sort(scratch));
  return Sorted{key_buffers[0], order[0]};
}

template <>
absl::Status OnCuda::Offsets(Operation& op, ListKind kind, const Classes& classes,
                             int64_t* offsets) {
  return op.Launch(GetOffsetKernel(), {1, kScanThreads}, kind, classes, offsets);
}

template <>
template <typename Terms>
absl::Status OnCuda::Scatter(Operation& op, uint64_t* keys, int64_t size, const Terms& terms,
                             int64_t rows, const TensorView& target) {
  KEEL_ASSIGN_OR_RETURN(const Sorted sorted, Sort(op, keys, size, std::bit_width<uint64_t>(rows)));
  KEEL_RETURN_IF_ERROR(FillWithZeros(op, target));
  return SumLevels(op, SumRuns<Terms>{terms,
                                      sorted.keys,
                                      sorted.order,
                                      size,
                                      static_cast<uint64_t>(rows),
                                      {target.data, 1, target.dtype}});
}

template <>
template <typename A>
absl::StatusOr<A*> OnCuda::PrepareProducts(Operation& op, Band<A>& /*band*/) {
  return op.Scratch<A>(PartsSize(op));
}

template <>
template <typename A>
absl::Status OnCuda::Gaps(Operation& op, const Band<A>& band) {
  const int64_t tiles = int64_t{CeilDiv(band.rows, kTile)} * CeilDiv(band.columns(), kTile);
  return op.Launch(GetProductKernel<A>(Product::kGaps), {tiles, kProductThreads}, band,
                   band.unit.width, nullptr);
}

// A band of a large batch has too few rows to give each only a warp.
template <>
template <typename A>
absl::Status OnCuda::PullNearRows(Operation& op, const Band<A>& band, A* parts) {
  const int64_t size = int64_t{band.rows} * band.unit.width;
  const int64_t most =
      std::min(PartsSize(op) / size, WantedBlocks(op) * kStepThreads / 32 / band.rows);
  const int split_depth =
                RoundUp(CeilDiv<int>(band.columns(), std::max<int64_t>(most, 1)), kSegment),
            splits = CeilDiv(band.columns(), split_depth);
  if (splits == 1) return Run(op, PullNear<A>{band, false}, band.rows, band.size);
  KEEL_RETURN_IF_ERROR(
      Run(op, PullNear<A>{band, false, parts, split_depth}, int64_t{band.rows} * splits, kSegment));
  return LaunchStep(op,
                    AddSplits<A>{parts, splits, size, band.gradient[band.first],
                                 band.near_rows + band.first, band.unit.width},
                    size);
}

template <>
template <typename A>
absl::Status OnCuda::Pull(Operation& op, const Band<A>& band, bool by_column, A* parts) {
  const int rows = by_column ? band.columns() : band.rows,
            depth = by_column ? band.rows : band.columns(), width = band.unit.width;
  const int64_t tiles = int64_t{CeilDiv(rows, kTile)} * CeilDiv(width, kTile),
                size = int64_t{rows} * width;
  const int split_depth =
      RoundUp(CeilDiv<int>(depth, std::max<int64_t>(WantedBlocks(op) / tiles, 1)), kTileDepth<A>);
  const int splits = CeilDiv(depth, split_depth);
  KEEL_RETURN_IF_ERROR(op.Launch(
      GetProductKernel<A>(by_column ? Product::kPullColumns : Product::kPullRows),
      {tiles * splits, kProductThreads}, band, split_depth, splits > 1 ? parts : nullptr));
  return splits > 1
             ? LaunchStep(op,
                          AddSplits<A>{parts, splits, size,
                                       band.gradient[by_column ? band.first_column : band.first]},
                          size)
             : absl::OkStatus();
}

KEEL_INSTANTIATE_PRIMITIVES(OnCuda, float);
KEEL_INSTANTIATE_PRIMITIVES(OnCuda, double);

}  // namespace keel::internal::pair_gather
