// A band's three matrix products. Four warps take 32 x 32 results each, from two stages of shared
// memory. f32 runs on tensor cores at full accuracy, and so do 16-bit inputs, whose normalised rows
// are f32 too. f64 and sm_75 use plain multiply-adds on the same tiles. Bound by the L2 cache and
// by instruction issue.

#include "kernels/common/cuda/mma.cuh"
#include "kernels/common/cuda/reduce.cuh"
#include "kernels/pair_gather/cuda/kernels.h"

namespace keel::internal::pair_gather {
namespace {

// A [kTile, depth] operand in shared memory. Like its source, it is contiguous either along the
// depth or across it. The padding keeps a fragment's 32 words in different banks both ways.
template <typename A, bool kAlongDepth>
struct alignas(16) Operand {
  static constexpr int kLength = kAlongDepth ? kTileDepth<A> : kTile,
                       kLines = kAlongDepth ? kTile : kTileDepth<A>;
  static constexpr int kPitch = kLength + (kAlongDepth ? 4 : 8), kSize = 16 / sizeof(A);

  // Element (i, k) of the source is at i pitch + k, or k pitch + i. Past `count` or `depth` it is
  // 0.
  __device__ void Fetch(const A* source, int64_t pitch, int first, int count, int k, int depth) {
    constexpr int kVectors = kLength / kSize, kLinesAtOnce = kProductThreads / kVectors;
    const int column = threadIdx.x % kVectors * kSize, at = (kAlongDepth ? k : first) + column;
    const int bytes = Max(Min((kAlongDepth ? depth : count) - at, kSize), 0) * sizeof(A);
    KEEL_UNROLL
    for (int pass = 0; pass < kLines / kLinesAtOnce; ++pass) {
      const int line = pass * kLinesAtOnce + threadIdx.x / kVectors,
                from = (kAlongDepth ? first : k) + line;
      const bool inside = from < (kAlongDepth ? count : depth) && bytes > 0;
      CopyAsync<16>(SharedAddress(&data[line][column]), source + (inside ? from * pitch + at : 0),
                    inside ? bytes : 0);
    }
  }

  __device__ A operator()(int i, int k) const { return kAlongDepth ? data[i][k] : data[k][i]; }

  A data[kLines][kPitch];
};

template <typename A, Product kProduct>
__global__ void __launch_bounds__(kProductThreads, 3)
    BandProduct(const __grid_constant__ Band<A> band, int split_depth, A* parts) {
  constexpr bool kGaps = kProduct == Product::kGaps, kColumns = kProduct == Product::kPullColumns;
  __shared__ Operand<A, !kColumns> left[2];
  __shared__ Operand<A, kGaps> right[2];
  const int width = band.centred.width, rows = kColumns ? band.columns() : band.rows,
            columns = kGaps ? band.size : width;
  const int first_column = kGaps ? band.first_column : 0;
  const uint32_t down = CeilDiv(rows, kTile), across = CeilDiv(columns - first_column, kTile);
  const int row0 = blockIdx.x % down * kTile,
            column0 = first_column + blockIdx.x / down % across * kTile,
            split = blockIdx.x / down / across;
  const int begin = split * split_depth,
            end = Min(begin + split_depth, kGaps      ? width
                                           : kColumns ? band.rows
                                                      : band.columns());
  const auto fetch = [&](int stage, int k) {
    left[stage].Fetch(kGaps ? band.centred[band.first] : band.weights + band.first_column,
                      kGaps ? width : band.pitch, row0, rows, k, end);
    right[stage].Fetch(band.centred[kGaps      ? 0
                                    : kColumns ? band.first
                                               : band.first_column],
                       width, column0, columns, k, end);
    CommitCopies();
  };

  // This lane has rows i0 + 8 m for m < 4, and columns j0 + 8 n and the next for n < 4.
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int i0 = threadIdx.x / 64 * 32 + g, warp_column = threadIdx.x / 32 % 2 * 32,
            j0 = warp_column + 2 * t;
  A sums[2][4][4] = {}, row_sums[4] = {};
  // A long sum of f32 is set aside every so many terms, which keeps its rounding from adding up.
  constexpr int kSumBlock = kGaps && sizeof(A) == 4 ? 512 : 0;
  A earlier[32] = {};
  fetch(0, begin);
  for (int base = begin, stage = 0; base < end; base += kTileDepth<A>, stage ^= 1) {
    WaitForCopies<0>();
    __syncthreads();
    if (base + kTileDepth<A> < end) fetch(stage ^ 1, base + kTileDepth<A>);
    if (kSumBlock > 0 && base > 0 && (base & (kSumBlock - 1)) == 0) {
      KEEL_UNROLL
      for (int e = 0; e < 32; ++e) {
        earlier[e] += sums[e / 16][e / 4 % 4][e % 4];
        sums[e / 16][e / 4 % 4][e % 4] = 0;
      }
    }
    if constexpr (kAmpere && sizeof(A) == 4) {
#pragma unroll 2
      for (int k = t; k < kTileDepth<A> + t; k += 8) {
        LeftFragment<float> a[2];
        KEEL_UNROLL
        for (int e = 0; e < 8; ++e) {
          const float value = left[stage](i0 + e / 4 * 16 + e % 2 * 8, k + e / 2 % 2 * 4);
          a[e / 4].Set(e % 4, __float_as_uint(value));
          row_sums[e / 4 * 2 + e % 2] += value;
        }
        KEEL_UNROLL
        for (int n = 0; n < 4; ++n) {
          RightFragment<float> b;
          b.Set(0, __float_as_uint(right[stage](warp_column + 8 * n + g, k)));
          b.Set(1, __float_as_uint(right[stage](warp_column + 8 * n + g, k + 4)));
          Accumulate(sums[0][n], a[0], b);
          Accumulate(sums[1][n], a[1], b);
        }
      }
    } else {
#pragma unroll 1
      for (int k = 0; k < kTileDepth<A>; ++k) {
        KEEL_UNROLL
        for (int m = 0; m < 4; ++m) {
          const A value = left[stage](i0 + 8 * m, k);
          if (k % 4 == t) row_sums[m] += value;
          KEEL_UNROLL
          for (int e = 0; e < 8; ++e)
            sums[m / 2][e / 2][m % 2 * 2 + e % 2] +=
                value * right[stage](j0 + e / 2 * 8 + e % 2, k);
        }
      }
    }
  }

  KEEL_UNROLL
  for (int e = 0; e < 32 && kSumBlock > 0; ++e) sums[e / 16][e / 4 % 4][e % 4] += earlier[e];

  struct alignas(2 * sizeof(A)) Pair {
    A first, second;
  };
  A squares[8];
  KEEL_UNROLL
  for (int e = 0; e < 8 && kGaps; ++e)
    squares[e] = band.squares[Min(column0 + j0 + e / 2 * 8 + e % 2, columns - 1)];
  KEEL_UNROLL
  for (int m = 0; m < 4; ++m) {
    const int i = row0 + i0 + 8 * m;
    const A square = kGaps && i < rows ? band.squares[band.first + i] : 0;
    const A pull = kGaps ? 0 : WarpReduce(row_sums[m], 4) * band.distances();
    KEEL_UNROLL
    for (int n = 0; n < 4; ++n) {
      const int j = column0 + j0 + 8 * n;
      if (i >= rows || j >= columns) continue;
      const Pair sum = {sums[m / 2][n][m % 2 * 2], sums[m / 2][n][m % 2 * 2 + 1]};
      if constexpr (kGaps) {
        *reinterpret_cast<Pair*>(band.Gaps(i) + j) = {
            band.FromProduct(i, j, sum.first, square + squares[2 * n]),
            j + 1 < columns ? band.FromProduct(i, j + 1, sum.second, square + squares[2 * n + 1])
                            : 0};
      } else {
        const int own = (kColumns ? band.first_column : band.first) + i;
        auto* out = reinterpret_cast<Pair*>(parts != nullptr
                                                ? parts + (int64_t{split} * rows + i) * width + j
                                                : band.gradient[own] + j);
        const Pair y = *reinterpret_cast<const Pair*>(band.centred[own] + j),
                   before = parts != nullptr ? Pair{} : *out;
        *out = {before.first + (pull * y.first - sum.first),
                before.second + (pull * y.second - sum.second)};
      }
    }
  }
}

}  // namespace

template <typename A>
ProductKernel<A> GetProductKernel(Product product) {
  if (product == Product::kGaps) return BandProduct<A, Product::kGaps>;
  return product == Product::kPullRows ? BandProduct<A, Product::kPullRows>
                                       : BandProduct<A, Product::kPullColumns>;
}

template ProductKernel<float> GetProductKernel<float>(Product);
template ProductKernel<double> GetProductKernel<double>(Product);

}  // namespace keel::internal::pair_gather
