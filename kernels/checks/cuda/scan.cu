// A block takes a run of elements, and each thread loads all of its own before it looks at any.
// Bound by the launch for a batch's labels, and by memory for millions.

#include <type_traits>

#include "kernels/checks/internal/scans.h"
#include "kernels/common/cuda/reduce.cuh"

namespace keel::internal::checks {
namespace {

template <typename Scan>
__global__ void __launch_bounds__(kScanThreads)
    ScanElements(const __grid_constant__ Scan scan, int64_t size) {
  const int64_t first = int64_t{blockIdx.x} * kScanThreads * kScanElementsPerThread + threadIdx.x;
  decltype(scan.Load(0)) values[kScanElementsPerThread] = {};
  const auto each = [&](auto body) {
    KEEL_UNROLL
    for (int k = 0; k < kScanElementsPerThread; ++k) {
      if (first + k * kScanThreads < size) body(first + k * kScanThreads, values[k]);
    }
  };
  each([&](int64_t i, auto& value) { value = scan.Load(i); });
  if constexpr (std::is_same_v<Scan, FingerprintScan>) {
    unsigned long long sum = 0;  // NOLINT(google-runtime-int): the type of CUDA's atomics.
    each([&](int64_t i, uint64_t value) { sum += scan.Visit(i, value); });
    sum = WarpReduce(sum, 32);
    if (threadIdx.x % 32 == 0) atomicAdd(reinterpret_cast<decltype(&sum)>(scan.sum), sum);
  } else {
    each([&](int64_t i, auto value) { scan.Visit(i, value); });
  }
}

}  // namespace

template <typename Scan>
ScanKernel<Scan> GetScanKernel() {
  return ScanElements<Scan>;
}

template ScanKernel<IndexScan> GetScanKernel();
template ScanKernel<IntervalScan<float>> GetScanKernel();
template ScanKernel<IntervalScan<double>> GetScanKernel();
template ScanKernel<FingerprintScan> GetScanKernel();
template ScanKernel<EqualityScan> GetScanKernel();

}  // namespace keel::internal::checks
