// Work that is one value per row: NLL, the mean's denominator, and the final sum. Threads stride
// over rows and add in f64, in an order that depends only on the sizes. Bound by latency.

#include <cub/block/block_reduce.cuh>

#include "kernels/common/cuda/reduce.cuh"
#include "kernels/cross_entropy/cuda/kernels.h"

namespace keel::internal::cross_entropy {
namespace {

// The block's sum of term(i) over its share of [0, count), valid in thread 0.
template <typename Term>
__device__ Totals SumOver(int64_t count, Term term) {
  Totals totals;
  for (int64_t i = GlobalThread(); i < count; i += int64_t{gridDim.x} * kLabelThreads)
    totals = totals + term(i);
  return cub::BlockReduce<Totals, kLabelThreads>().Sum(totals);
}

template <typename A>
__global__ void __launch_bounds__(kLabelThreads) WeighLabels(const __grid_constant__ Problem p) {
  const Totals totals = SumOver(p.rows, [&](int64_t row) { return p.Weigh<A>(row); });
  if (threadIdx.x == 0) p.partial_totals[blockIdx.x] = totals;
}

template <typename T>
__global__ void __launch_bounds__(kLabelThreads) NllRows(const __grid_constant__ Problem p) {
  const Totals totals = SumOver(p.rows, [&](int64_t row) { return p.NllRow<T>(row); });
  if (threadIdx.x == 0 && p.partial_totals != nullptr) p.partial_totals[blockIdx.x] = totals;
}

template <typename A>
__global__ void __launch_bounds__(kLabelThreads)
    SumTotals(const __grid_constant__ Problem p, int64_t count, Totals* sum) {
  const Totals totals = SumOver(count, [&](int64_t i) { return p.partial_totals[i]; });
  if (threadIdx.x != 0) return;
  if (sum != nullptr) {
    *sum = totals;
  } else {
    p.Publish<A>(totals);
  }
}

}  // namespace

LabelKernel GetWeighKernel(DType dtype) {
  return WithAccumulator(dtype, []<typename A>(A) -> LabelKernel { return WeighLabels<A>; });
}

LabelKernel GetNllKernel(DType dtype) {
  return WithFloat(dtype, []<typename T>(T) -> LabelKernel { return NllRows<T>; });
}

SumKernel GetSumKernel(DType dtype) {
  return WithAccumulator(dtype, []<typename A>(A) -> SumKernel { return SumTotals<A>; });
}

}  // namespace keel::internal::cross_entropy
