// The CPU's own matrix product, in the manner of BLIS.

#ifndef KEEL_KERNELS_COMMON_CPU_PRODUCT_H_
#define KEEL_KERNELS_COMMON_CPU_PRODUCT_H_

#include <cstdint>

#include "guards/matrix_product.h"

namespace keel::internal {

// A packed block of the right matrix stays in the L2 cache, and a panel of the left in the L1.
inline constexpr int64_t kPackedDepth = 256, kPackedColumns = 256, kPanelRows = 12;
inline constexpr int64_t kPackedElements = kPackedDepth * kPackedColumns;

// Rows [begin, end) of up to kPackedColumns columns, on the calling thread. `packed` has room for
// kPackedElements accumulators.
void MultiplyBlock(const MatrixProduct& product, int64_t begin, int64_t end, int64_t first_column,
                   void* packed);

}  // namespace keel::internal

#endif  // KEEL_KERNELS_COMMON_CPU_PRODUCT_H_
