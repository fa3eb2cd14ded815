// Reductions that give every participant the result, in a fixed order. CUB's need the number of
// threads at compile time; these serve kernels that choose it at launch.

#ifndef KEEL_KERNELS_COMMON_CUDA_REDUCE_CUH_
#define KEEL_KERNELS_COMMON_CUDA_REDUCE_CUH_

#include "kernels/common/cuda/ptx.cuh"

namespace keel::internal {

struct Plus {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Larger {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return fmax(a, b);
  }
};

struct Smaller {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return Min(a, b);
  }
};

// Over aligned groups of `lanes` lanes, a power of two. The whole warp calls it.
template <typename T, typename Combine = Plus>
__device__ __forceinline__ T WarpReduce(T value, int lanes = 32, Combine combine = {}) {
  for (unsigned step = lanes >> 1; step > 0; step >>= 1)
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, step));
  return value;
}

// The same for `threads` up to 32. A larger group is the whole block, which then calls it.
template <typename T, typename Combine = Plus>
__device__ __forceinline__ T GroupReduce(T value, int threads, Combine combine = {}) {
  if (threads <= 32) return WarpReduce(value, threads, combine);
  __shared__ T partials[32];
  value = WarpReduce(value, 32, combine);
  __syncthreads();
  if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = value;
  __syncthreads();
  if (threads == 1024) return WarpReduce(partials[threadIdx.x % 32], 32, combine);  // Unrolled.
  return WarpReduce(partials[threadIdx.x & (threads / 32 - 1)], threads / 32, combine);
}

__device__ __forceinline__ int64_t GlobalThread() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

template <typename T>
__device__ __forceinline__ T* DynamicShared() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
}

}  // namespace keel::internal

#endif  // KEEL_KERNELS_COMMON_CUDA_REDUCE_CUH_
