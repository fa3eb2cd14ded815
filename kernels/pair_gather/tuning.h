// Sizes for the pair kernels. They follow from cache sizes and counts. The benchmarks have run with
// them on a CPU, and not on a GPU.

#ifndef KEEL_KERNELS_PAIR_GATHER_TUNING_H_
#define KEEL_KERNELS_PAIR_GATHER_TUNING_H_

#include <cstdint>

#include "kernels/common/tunable.h"

namespace keel::internal::pair_gather {

// The bytes of a band's gaps, and as many again for its weights. Both together should stay in the
// last-level cache. A band never has fewer rows than a tile.
inline constexpr Tunable kGpuBandBytes{16 << 20};
inline constexpr int64_t kCpuBandBytes = 4 << 20;
inline constexpr int kFewestBandRows = 64;

// A GPU team grows until each member has at most this many elements of an item.
inline constexpr Tunable kElementsPerMember{4};
// Items of at least this many elements get a whole block, where the step allows it.
inline constexpr int kBlockTeamElements = 2048;
// Blocks for each multiprocessor that a product's depth is split to reach.
inline constexpr Tunable kProductBlocksPerMultiprocessor{3};

// Elements in a CPU task: enough to hide the cost of handing it out.
inline constexpr int64_t kCpuTaskElements = 1 << 14;

// The CPU adds up a gradient in f64 if an index may repeat more often than this. A running f32 sum
// of n equal terms can be off by n / 4 units in its last place.
inline constexpr int64_t kMostRepeatsInF32 = 512;
// It then sorts the entries, unless an f64 copy of the gradient has fewer elements for each.
inline constexpr int64_t kElementsPerSortedEntry = 64;

// A listed loss is summed in at most about this many parts.
inline constexpr int64_t kListedParts = 1 << 14;

}  // namespace keel::internal::pair_gather

#endif  // KEEL_KERNELS_PAIR_GATHER_TUNING_H_
