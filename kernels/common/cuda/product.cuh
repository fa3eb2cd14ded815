// A warp's two matrix products over tiles in shared memory, at the accuracy of the accumulator:
// rows by rows, as for similarities, and weights by rows, as for their gradient.
//
// f16 and bf16 run on their own tensor cores, and f32 on tf32's in three parts. f64 and sm_75 use
// plain multiply-adds with the same layout of sums.

#ifndef KEEL_KERNELS_COMMON_CUDA_PRODUCT_CUH_
#define KEEL_KERNELS_COMMON_CUDA_PRODUCT_CUH_

#include "kernels/common/cuda/mma.cuh"
#include "kernels/common/cuda/reduce.cuh"

namespace keel::internal {

// A warp's kRows x kColumns results. mma.cuh says which lane has which.
template <typename A, int kRows, int kColumns>
struct WarpSums {
  static_assert(kRows % 16 == 0 && kColumns % 16 == 0);

  // This lane has rows Row(0), Row(1), ..., and columns Column(n) and the next.
  __device__ static int Row(int r) { return threadIdx.x % 32 / 4 + 8 * r; }
  __device__ static int Column(int n) { return threadIdx.x % 4 * 2 + 8 * n; }

  // Calls body(r, n, two sums) for all of them.
  template <typename Body>
  __device__ void ForEach(Body body) const {
    KEEL_UNROLL
    for (int r = 0; r < kRows / 8; ++r) {
      KEEL_UNROLL
      for (int n = 0; n < kColumns / 8; ++n)
        body(r, n, Two<A>{at[r / 2][n][r % 2 * 2], at[r / 2][n][r % 2 * 2 + 1]});
    }
  }

  __device__ void operator+=(const WarpSums& other) {
    KEEL_UNROLL
    for (int e = 0; e < kRows * kColumns / 32; ++e) {
      const int m = e / (kColumns / 2), n = e / 4 % (kColumns / 8);
      at[m][n][e % 4] += other.at[m][n][e % 4];
    }
  }

  A at[kRows / 16][kColumns / 8][4] = {};
};

template <typename T>
inline constexpr bool kOnTensorCores = kAmpere && sizeof(T) <= 4;

// sums[i][j] += left(i, k) right(j, k) over `depth`, without tensor cores.
template <typename A, int kRows, int kColumns, typename Left, typename Right>
__device__ __forceinline__ void MultiplyElements(WarpSums<A, kRows, kColumns>& sums, int depth,
                                                 int columns, Left left, Right right) {
#pragma unroll 1
  for (int k = 0; k < depth; ++k) {
    KEEL_UNROLL
    for (int r = 0; r < kRows / 8; ++r) {
      const A value = left(sums.Row(r), k);
      KEEL_UNROLL
      for (int e = 0; e < kColumns / 4; ++e) {
        if (e / 8 * 32 < columns)
          sums.at[r / 2][e / 2][r % 2 * 2 + e % 2] += value * right(sums.Column(e / 2) + e % 2, k);
      }
    }
  }
}

// sums[i][j] += the dot product of row i of `left` and row j of `right`, over `depth` elements,
// which are a multiple of 32 bytes. Both have a TilePitch().
template <typename T, int kRows, int kColumns>
__device__ __forceinline__ void MultiplyRows(WarpSums<Acc<T>, kRows, kColumns>& sums, const T* left,
                                             const T* right, int pitch, int depth) {
  if constexpr (kOnTensorCores<T>) {
    constexpr int kVector = 16 / sizeof(T);
    const int lane = threadIdx.x % 32;
    left += lane % 16 * pitch + lane / 16 * kVector;
    right += (lane % 8 + lane / 16 * 8) * pitch + lane / 8 % 2 * kVector;
#pragma unroll 2
    for (int k = 0; k < depth; k += 2 * kVector) {
      uint32_t words[4];
      LeftFragment<T> a[kRows / 16];
      KEEL_UNROLL
      for (int e = 0; e < kRows / 4; ++e) {
        if (e % 4 == 0) LoadMatrices<false>(words, left + e / 4 * 16 * pitch + k);
        a[e / 4].Set(e % 4, words[e % 4]);
      }
      KEEL_UNROLL
      for (int n = 0; n < kColumns / 8; ++n) {
        if (n % 2 == 0) LoadMatrices<false>(words, right + 8 * n * pitch + k);
        RightFragment<T> b;
        b.Set(0, words[n % 2 * 2]);
        b.Set(1, words[n % 2 * 2 + 1]);
        KEEL_UNROLL
        for (int m = 0; m < kRows / 16; ++m) Accumulate(sums.at[m][n], a[m], b);
      }
    }
  } else {
    MultiplyElements(
        sums, depth, kColumns, [&](int i, int k) { return Widen(left[i * pitch + k]); },
        [&](int j, int k) { return Widen(right[j * pitch + k]); });
  }
}

// AddWeightedRows() takes this many rows at a time.
template <typename T>
inline constexpr int kWeightedRows = sizeof(T) == 8 ? 16 : 32;

// 16 x 32 weights as 16-bit heads and remainders, which keep 16 bits or more between
// them. For f16's narrow range each row is first scaled by a power of two.
template <typename T>
struct SplitWeights {
  template <typename Weights>
  __device__ SplitWeights(Weights weights, int first_row) {
    KEEL_UNROLL
    for (int r = 0; r < 2; ++r) {
      Two<float> two[4];
      float largest = 0, scale = 1;
      KEEL_UNROLL
      for (int e = 0; e < 4; ++e) {
        two[e] = weights(first_row + threadIdx.x % 32 / 4 + 8 * r, threadIdx.x % 4 * 2 + 8 * e);
        largest = fmaxf(largest, fmaxf(fabsf(two[e].first), fabsf(two[e].second)));
      }
      if constexpr (std::is_same_v<T, Half>) {
        const uint32_t exponent =
            __float_as_uint(Min(Max(WarpReduce(largest, 4, Larger{}), 0x1p-100F), 0x1p127F)) &
            0x7F800000;
        unscale[r] = __uint_as_float(exponent - (14 << 23));
        scale = __uint_as_float(((254U + 14) << 23) - exponent);
      }
      KEEL_UNROLL
      for (int e = 0; e < 4; ++e) {
        const float low = two[e].first * scale, high = two[e].second * scale;
        const uint32_t word = head[e / 2][e % 2 * 2 + r] = PackPair<T>(low, high);
        rest[e / 2][e % 2 * 2 + r] =
            PackPair<T>(low - PairElement<T>(word, 0), high - PairElement<T>(word, 1));
      }
    }
  }

  uint32_t head[2][4], rest[2][4];
  float unscale[2] = {1, 1};
};

// sums[i][j] += W[i][k] rows[k][j] over kWeightedRows rows with a TilePitch(), for j below
// `columns`, a multiple of 32. For an even k, weights(i, k) gives W[i][k] and W[i][k + 1].
template <typename T, int kRows, int kColumns, typename Weights>
__device__ __forceinline__ void AddWeightedRows(WarpSums<Acc<T>, kRows, kColumns>& sums,
                                                Weights weights, const T* rows, int pitch,
                                                int columns = kColumns) {
  const int lane = threadIdx.x % 32;
  if constexpr (!kOnTensorCores<T>) {
    MultiplyElements(
        sums, kWeightedRows<T>, columns,
        [&](int i, int k) { return k % 2 == 0 ? weights(i, k).first : weights(i, k - 1).second; },
        [&](int j, int k) { return Widen(rows[k * pitch + j]); });
  } else if constexpr (sizeof(T) == 4) {
    // The depth is taken in the order 0, 2, 4, 6, 1, 3, 5, 7, which avoids bank conflicts.
#pragma unroll 1
    for (int k = lane % 4 * 2; k < kWeightedRows<T>; k += 8) {
      LeftFragment<T> a[kRows / 16];
      KEEL_UNROLL
      for (int r = 0; r < kRows / 8; ++r) {
        const Two<float> two = weights(sums.Row(r), k);
        a[r / 2].Set(r % 2, __float_as_uint(two.first));
        a[r / 2].Set(r % 2 + 2, __float_as_uint(two.second));
      }
      KEEL_UNROLL
      for (int n = 0; n < kColumns / 8; ++n) {
        if (n / 4 * 32 >= columns) break;
        RightFragment<T> b;
        b.Set(0, __float_as_uint(rows[k * pitch + 8 * n + lane / 4]));
        b.Set(1, __float_as_uint(rows[(k + 1) * pitch + 8 * n + lane / 4]));
        KEEL_UNROLL
        for (int m = 0; m < kRows / 16; ++m) Accumulate(sums.at[m][n], a[m], b);
      }
    }
  } else {
    KEEL_UNROLL
    for (int m = 0; m < kRows / 16; ++m) {
      const SplitWeights<T> a(weights, 16 * m);
      KEEL_UNROLL
      for (int n = 0; n < kColumns / 8; ++n) {
        if (n / 4 * 32 >= columns) break;
        uint32_t words[4];
        LoadMatrices<true>(words, rows + lane * pitch + 8 * n);
        // From zero, so that the tensor cores' truncation does not grow with the depth.
        float step[4] = {};
        KEEL_UNROLL
        for (int e = 0; e < 4; ++e) {
          MultiplyAdd<T>(step, e < 2 ? a.rest[e] : a.head[e - 2],
                         {words[e % 2 * 2], words[e % 2 * 2 + 1]}, step);
        }
        KEEL_UNROLL
        for (int e = 0; e < 4; ++e) sums.at[m][n][e] += step[e] * a.unscale[e / 2];
      }
    }
  }
}

}  // namespace keel::internal

#endif  // KEEL_KERNELS_COMMON_CUDA_PRODUCT_CUH_
