// Each kernel ends in a store that never happens, which the compiler cannot know.

#include "benchmarks/harness/ceilings.h"

#include "kernels/common/cuda/reduce.cuh"

namespace keel::benchmarks {
namespace {

constexpr int kChains = 8;  // Independent, to cover the pipeline's latency.

__global__ void __launch_bounds__(kCeilingThreads) Read(float* zeros, int64_t vectors) {
  uint32_t any = 0;
#pragma unroll 8
  for (int64_t i = internal::GlobalThread(); i < vectors;
       i += int64_t{gridDim.x} * kCeilingThreads) {
    const uint4 v = reinterpret_cast<const uint4*>(zeros)[i];
    any |= v.x | v.y | v.z | v.w;
  }
  if (any != 0) *zeros = 1;
}

// T is the tensor cores' type, or void for plain multiply-adds.
template <typename T>
__global__ void __launch_bounds__(kCeilingThreads) Multiply(float* zeros, int64_t /*vectors*/) {
  const float x = zeros[threadIdx.x];
  const uint32_t bits = __float_as_uint(x);
  float sums[kChains][4], total = 0;
  KEEL_UNROLL
  for (int i = 0; i < 4 * kChains; ++i) sums[i / 4][i % 4] = zeros[i];
#pragma unroll 16
  for (int step = 0; step < kCeilingSteps / kChains; ++step) {
    KEEL_UNROLL
    for (float (&sum)[4] : sums) {
      if constexpr (std::is_void_v<T>) {
        sum[0] = fmaf(sum[0], x, x);
      } else {
        internal::MultiplyAdd<T>(sum, {bits, bits, bits, bits}, {bits, bits}, sum);
      }
    }
  }
  KEEL_UNROLL
  for (int i = 0; i < 4 * kChains; ++i) total += sums[i / 4][i % 4];
  if (total != 0) *zeros = total;
}

}  // namespace

CeilingKernel GetCeilingKernel(Ceiling kind) {
  constexpr CeilingKernel kKernels[] = {Read, Multiply<void>, Multiply<float>, Multiply<BFloat16>};
  return kKernels[static_cast<int>(kind)];
}

}  // namespace keel::benchmarks
