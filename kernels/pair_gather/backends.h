// What the operations need from a back end. Each call here goes to the operation's device.

#ifndef KEEL_KERNELS_PAIR_GATHER_BACKENDS_H_
#define KEEL_KERNELS_PAIR_GATHER_BACKENDS_H_

#include <algorithm>
#include <bit>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "guards/operation.h"
#include "kernels/pair_gather/steps/all.h"
#include "kernels/pair_gather/tuning.h"

namespace keel::internal::pair_gather {

struct Sorted {
  const uint64_t* keys;
  const uint32_t* order;
};

// The parts that differ between the back ends: cuda/launch.cc and cpu/launch.cc each define them.
template <bool kOnGpu>
struct Primitives {
  // A stable sort by the low `bits`. It may overwrite `keys`.
  static absl::StatusOr<Sorted> Sort(Operation& op, uint64_t* keys, int64_t size, int bits);
  static absl::Status Offsets(Operation& op, ListKind kind, const Classes& classes,
                              int64_t* offsets);

  // Sets row k of `target`, dense [rows, terms.width], to the sum of the entries with key k. Key
  // `rows` drops an entry. It may overwrite `keys`.
  template <typename Terms>
  static absl::Status Scatter(Operation& op, uint64_t* keys, int64_t size, const Terms& terms,
                              int64_t rows, const TensorView& target);

  // Allocates what the calls below need for bands of up to `band.rows` rows. Returns `parts`.
  template <typename A>
  static absl::StatusOr<A*> PrepareProducts(Operation& op, Band<A>& band);
  template <typename A>
  static absl::Status Gaps(Operation& op, const Band<A>& band);
  template <typename A>
  static absl::Status PullNearRows(Operation& op, const Band<A>& band, A* parts);
  template <typename A>
  static absl::Status Pull(Operation& op, const Band<A>& band, bool by_column, A* parts);
};

// Calls function(Primitives<...>{}) for the operation's device.
template <typename Function>
auto OnBackend(const Operation& op, Function function) {
  return op.device().is_cuda() ? function(Primitives<kCudaBuild>{}) : function(Primitives<false>{});
}

enum class Widest : uint8_t { kWarp, kBlock };

// The size of a GPU team for items of that many elements.
inline int TeamBits(int64_t elements, Widest widest) {
  if (widest == Widest::kBlock && elements >= kBlockTeamElements)
    return std::countr_zero<unsigned>(kStepThreads);
  return std::min<int>(
      std::bit_width<uint64_t>(std::max<int64_t>(elements - 1, 0) / kElementsPerMember()), 5);
}

template <typename Step>
absl::Status LaunchStep(Operation& op, const Step& step, int64_t items, int team_bits = 0) {
  return op.Launch(GetStepKernel<Step>(), {CeilDiv(items << team_bits, kStepThreads), kStepThreads},
                   step, items, team_bits);
}

// Runs a step on `items` items of about `elements` elements each.
template <typename Step>
absl::Status Run(Operation& op, const Step& step, int64_t items, int64_t elements = 1,
                 Widest widest = Widest::kWarp) {
  if constexpr (kCudaBuild) {
    if (op.device().is_cuda()) return LaunchStep(op, step, items, TeamBits(elements, widest));
  }
  return op.ForRanges(items, kCpuTaskElements / std::max<int64_t>(elements, 1),
                      [&](int64_t begin, int64_t end, int) { RunStepOnCpu(step, begin, end); });
}

}  // namespace keel::internal::pair_gather

// Each back end's source ends with this.
#define KEEL_INSTANTIATE_PRIMITIVES(Backend, A)                                                \
  template absl::Status Backend::Scatter(Operation&, uint64_t*, int64_t, const ArrayTerms<A>&, \
                                         int64_t, const TensorView&);                          \
  template absl::Status Backend::Scatter(Operation&, uint64_t*, int64_t, const PairTerms<A>&,  \
                                         int64_t, const TensorView&);                          \
  template absl::StatusOr<A*> Backend::PrepareProducts(Operation&, Band<A>&);                  \
  template absl::Status Backend::Gaps(Operation&, const Band<A>&);                             \
  template absl::Status Backend::PullNearRows(Operation&, const Band<A>&, A*);                 \
  template absl::Status Backend::Pull(Operation&, const Band<A>&, bool, A*)

#endif  // KEEL_KERNELS_PAIR_GATHER_BACKENDS_H_
