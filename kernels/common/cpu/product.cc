#include "kernels/common/cpu/product.h"

#include <algorithm>
#include <bit>

#include "kernels/common/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/common/cpu/product.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h, which includes this file again for each instruction set.
#include "hwy/highway.h"
#include "kernels/common/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::internal::HWY_NAMESPACE {
namespace {

// A register tile is two vectors wide, and as tall as the registers allow.
constexpr int kTileRows = HWY_TARGET <= HWY_AVX3 || !HWY_ARCH_X86 ? kPanelRows : kPanelRows / 2;
// A panel of the left matrix keeps the direction of its source, so that packing it is a plain copy.
constexpr int kRowPitch = kPackedDepth + 16, kColumnPitch = 16;

// Widens a square that is a vector wide.
template <typename T, typename A>
HWY_INLINE void TransposeSquare(const T* from, int64_t pitch, A* to, int64_t to_pitch) {
  constexpr int kSize = kLanes<A>, kRounds = std::countr_zero<unsigned>(kSize);
  Vec<A> rows[kSize], mixed[kSize];
#pragma GCC unroll 16
  for (int i = 0; i < kSize; ++i) rows[i] = LoadWide(from + i * pitch);
  // Each perfect shuffle moves one bit from the row's index to the column's.
#pragma GCC unroll 4
  for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 8
    for (int i = 0; i < kSize / 2; ++i) {
      mixed[2 * i] = hn::InterleaveWholeLower(Tag<A>(), rows[i], rows[i + kSize / 2]);
      mixed[2 * i + 1] = hn::InterleaveWholeUpper(Tag<A>(), rows[i], rows[i + kSize / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSize; ++i) rows[i] = mixed[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kSize; ++i) StoreRounded(rows[i], to + i * to_pitch);
}

// Widens `count` runs of `size` elements. Runs are `pitch` apart, and their elements `step`.
template <typename A>
HWY_NOINLINE void Pack(const TensorView& from, int64_t offset, int64_t pitch, int64_t step,
                       int64_t count, int64_t size, A* to, int64_t to_pitch) {
  WithFloat(from.dtype, [&]<typename T>(T) HWY_ATTR {
    if constexpr (std::is_same_v<Acc<T>, A>) {
      const T* run = from.as<T>() + offset;
      if (step == 1) {
        for (int64_t i = 0; i < count; ++i, run += pitch, to += to_pitch) {
          int64_t j = 0;
          for (; j + kLanes<A> <= size; j += kLanes<A>) StoreRounded(LoadWide(run + j), to + j);
          const int rest = static_cast<int>(size - j);
          if (rest > 0) StoreRounded(LoadWide(run + j, rest), to + j, rest);
        }
        return;
      }
      const int64_t turned =
          pitch == 1 && size % kLanes<A> == 0 ? count / kLanes<A> * kLanes<A> : 0;
      for (int64_t j = 0; j < size; j += kLanes<A>) {
        for (int64_t i = 0; i < turned; i += kLanes<A>)
          TransposeSquare(run + j * step + i, step, to + i * to_pitch + j, to_pitch);
      }
      for (int64_t i = turned; i < count; ++i)
        GatherWide(run + i * pitch, step, size, to + i * to_pitch);
    }
  });
}

// The results of one register tile, and where they go.
template <typename A>
struct Target {
  A* data;
  int64_t pitch;
  int rows, columns;
  A alpha, beta;
};

template <typename A, bool kAlongDepth>
HWY_NOINLINE void Tile(const A* left, const A* right, int64_t depth, const Target<A>& to) {
  constexpr int kWidth = kLanes<A>;
  Vec<A> sums[2][kTileRows];
#pragma GCC unroll 12
  for (int r = 0; r < kTileRows; ++r) {
    sums[0][r] = sums[1][r] = Splat<A>(0);
    __builtin_prefetch(to.data + r * to.pitch, 1);
    __builtin_prefetch(to.data + r * to.pitch + 2 * kWidth - 1, 1);
  }
  MultiplyTile<A>(
      sums, depth,
      [&](int half, int64_t k) HWY_ATTR { return LoadWide(right + (2 * k + half) * kWidth); },
      [&](int r, int64_t k)
          HWY_ATTR { return Splat(left[kAlongDepth ? r * kRowPitch + k : k * kColumnPitch + r]); });
  const Vec<A> alpha = Splat(to.alpha), beta = Splat(to.beta);
  const Target<A> target = to;  // A copy, which no store can change.
#pragma GCC unroll 24
  for (int i = 0; i < 2 * kTileRows; ++i) {
    const int count = std::min(target.columns - i % 2 * kWidth, kWidth);
    if (i / 2 >= target.rows || count <= 0) continue;
    A* out = target.data + i / 2 * target.pitch + i % 2 * kWidth;
    const Vec<A> value = hn::Mul(sums[i % 2][i / 2], alpha);
    StoreRounded(target.beta != 0 ? hn::MulAdd(LoadWide(out, count), beta, value) : value, out,
                 count);
  }
}

}  // namespace

template <typename A>
HWY_FLATTEN void Block(const MatrixProduct& p, int64_t begin, int64_t end, int64_t first_column,
                       A* packed) {
  constexpr int kWidth = 2 * kLanes<A>;
  const int64_t columns = std::min(kPackedColumns, p.out.shape[1] - first_column),
                total = p.left.shape[1];
  const int64_t row_step = p.left.strides[0], depth_step = p.left.strides[1];
  HWY_ALIGN A panel[std::max(kPanelRows * kRowPitch, kPackedDepth * kColumnPitch)];
  for (int64_t base = 0; base < total; base += kPackedDepth) {
    const int64_t depth = std::min(kPackedDepth, total - base);
    for (int64_t j = 0; j < columns; j += kWidth) {
      const int64_t count = std::min<int64_t>(kWidth, columns - j);
      if (count < kWidth) std::fill_n(packed + j * depth, kWidth * depth, A{0});
      Pack(p.right, base * p.right.strides[0] + (first_column + j) * p.right.strides[1],
           p.right.strides[0], p.right.strides[1], depth, count, packed + j * depth, kWidth);
    }
    for (int64_t first = begin; first < end; first += kPanelRows) {
      const int64_t rows = std::min(kPanelRows, end - first),
                    offset = first * row_step + base * depth_step;
      if (rows < kPanelRows) std::fill(std::begin(panel), std::end(panel), A{0});
      depth_step == 1
          ? Pack(p.left, offset, row_step, 1, rows, depth, panel, kRowPitch)
          : Pack(p.left, offset, depth_step, row_step, depth, rows, panel, kColumnPitch);
      for (int r = 0; r < rows; r += kTileRows) {
        for (int64_t j = 0; j < columns; j += kWidth) {
          const Target<A> to{p.out.as<A>() + (first + r) * p.out.strides[0] + first_column + j,
                             p.out.strides[0],
                             static_cast<int>(rows - r),
                             static_cast<int>(columns - j),
                             static_cast<A>(p.alpha),
                             static_cast<A>(base == 0 ? p.beta : 1)};
          depth_step == 1 ? Tile<A, true>(panel + r * kRowPitch, packed + j * depth, depth, to)
                          : Tile<A, false>(panel + r, packed + j * depth, depth, to);
        }
      }
    }
  }
}

}  // namespace keel::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keel::internal {

void MultiplyBlock(const MatrixProduct& product, int64_t begin, int64_t end, int64_t first_column,
                   void* packed) {
  WithAccumulator(product.out.dtype, [&]<typename A>(A) {
    HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(Block<A>)(product, begin, end, first_column,
                                                static_cast<A*>(packed));
  });
}

}  // namespace keel::internal
#endif
