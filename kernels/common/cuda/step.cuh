// The kernel behind a step, with one team of threads for each item. A family's source ends with
// KEEL_CUDA_STEP(Step) for each of its steps, in namespace keel::internal.

#ifndef KEEL_KERNELS_COMMON_CUDA_STEP_CUH_
#define KEEL_KERNELS_COMMON_CUDA_STEP_CUH_

#include "kernels/common/cuda/reduce.cuh"
#include "kernels/common/step.h"

namespace keel::internal {

// Teams within a warp take their own paths, so each names only its own lanes in a collective.
class GpuTeam {
 public:
  __device__ explicit GpuTeam(int bits) : size_(1 << bits) {}

  __device__ int size() const { return size_; }
  __device__ int lane() const { return threadIdx.x & (size_ - 1); }

  template <typename T>
  __device__ T Sum(T value) const {
    return Reduce(value, Plus{});
  }
  template <typename T>
  __device__ T Least(T value) const {
    return Reduce(value, Smaller{});
  }
  __device__ void Sync() const { size_ > 32 ? __syncthreads() : __syncwarp(members()); }

  template <typename Test, typename Body>
  __device__ void Where(int count, Test test, Body body) const {
    for (int base = 0; base < count; base += size_) {
      uint32_t found =
          (__ballot_sync(members(), base + lane() < count && test(base + lane())) & members()) >>
          first();
      for (; found != 0; found &= found - 1) body(base + __ffs(found) - 1);
    }
  }

 private:
  __device__ int first() const { return threadIdx.x % 32 & -size_; }
  __device__ uint32_t members() const { return kWholeWarp >> (32 - size_) << first(); }

  template <typename T, typename Combine>
  __device__ T Reduce(T value, Combine combine) const {
    if (size_ > 32) return GroupReduce(value, size_, combine);
    for (int step = size_ / 2; step > 0; step /= 2)
      value = combine(value, __shfl_xor_sync(members(), value, step));
    return value;
  }

  const int size_;
};

template <typename Step>
__global__ void __launch_bounds__(kStepThreads, 2)
    StepItems(const __grid_constant__ Step step, int64_t items, int team_bits) {
  if (const int64_t item = GlobalThread() >> team_bits; item < items)
    step(item, GpuTeam(team_bits));
}

template <typename Step>
StepKernel<Step> GetStepKernel() {
  return StepItems<Step>;
}

}  // namespace keel::internal

#define KEEL_CUDA_STEP(...) template StepKernel<__VA_ARGS__> GetStepKernel<__VA_ARGS__>();

#endif  // KEEL_KERNELS_COMMON_CUDA_STEP_CUH_
