// The vectorised CPU kernels. Each does a range of work on the calling thread.

#ifndef KEEL_KERNELS_CROSS_ENTROPY_CPU_KERNELS_H_
#define KEEL_KERNELS_CROSS_ENTROPY_CPU_KERNELS_H_

#include <cstdint>

#include "kernels/cross_entropy/internal/problem.h"

namespace keel::internal::cross_entropy {

// Vectors along classes. Item i is split i % splits of row i / splits.
Totals RunRows(const Problem& problem, int64_t begin, int64_t end);

// Vectors along rows, for at most kTileRows rows of one run. `scratch` holds classes x
// RoundUp(count, kTileAlignment) accumulators.
inline constexpr int64_t kTileRows = 512, kTileAlignment = 16;
Totals RunTile(const Problem& problem, int64_t first_row, int64_t count, void* scratch);

}  // namespace keel::internal::cross_entropy

#endif  // KEEL_KERNELS_CROSS_ENTROPY_CPU_KERNELS_H_
