// Vector helpers for the CPU kernels. Highway compiles this once per instruction set.

#if defined(KEEL_KERNELS_COMMON_CPU_SIMD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_KERNELS_COMMON_CPU_SIMD_INL_H_
#undef KEEL_KERNELS_COMMON_CPU_SIMD_INL_H_
#else
#define KEEL_KERNELS_COMMON_CPU_SIMD_INL_H_
#endif

#include <cstdint>
#include <type_traits>

#include "hwy/highway.h"
#include "kernels/common/scalar.h"

HWY_BEFORE_NAMESPACE();
namespace keel::internal::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <typename A>
using Tag = hn::ScalableTag<A>;
template <typename A>
using Vec = hn::Vec<Tag<A>>;

// targets.h leaves out the instruction sets whose vectors have no fixed size.
template <typename A>
inline constexpr int kLanes = hn::MaxLanes(Tag<A>());

template <typename A>
HWY_INLINE Vec<A> Splat(A value) {
  return hn::Set(Tag<A>(), value);
}

template <typename T>
using HighwayType = std::conditional_t<std::is_same_v<T, Half>, hwy::float16_t, hwy::bfloat16_t>;

// Loads `count` elements, at most a vector's, and widens them. The other lanes are zero.
template <typename T>
HWY_INLINE Vec<Acc<T>> LoadWide(const T* from, int count = kLanes<Acc<T>>) {
  const Tag<Acc<T>> d;
  if constexpr (sizeof(T) == 2) {
    const hn::Rebind<uint16_t, decltype(d)> narrow;
    const auto* bits = reinterpret_cast<const uint16_t*>(from);
    const auto loaded =
        count == kLanes<float> ? hn::LoadU(narrow, bits) : hn::LoadN(narrow, bits, count);
    const Vec<float> value =
        hn::PromoteTo(d, hn::BitCast(hn::Rebind<HighwayType<T>, decltype(d)>(), loaded));
    if constexpr (std::is_same_v<T, Half> && HWY_TARGET > HWY_AVX2) {
      // Without F16C, Highway takes infinities and NaNs for numbers from 65536 up.
      const auto special = hn::Ge(hn::Abs(value), Splat(65536.F));
      return hn::Or(value, hn::IfThenElseZero(special, hn::Inf(d)));
    }
    return value;
  } else {
    return count == kLanes<T> ? hn::LoadU(d, from) : hn::LoadN(d, from, count);
  }
}

// Rounds to T and stores `count` elements.
template <typename T>
HWY_INLINE void StoreRounded(Vec<Acc<T>> value, T* to, int count = kLanes<Acc<T>>) {
  const Tag<Acc<T>> d;
  if constexpr (std::is_same_v<T, Half> && HWY_TARGET > HWY_AVX2) {
    // Without F16C, Highway truncates.
    float lanes[kLanes<float>];
    hn::StoreU(value, d, lanes);
    for (int i = 0; i < count; ++i) to[i] = RoundTo<Half>(lanes[i]);
  } else if constexpr (sizeof(T) == 2) {
    const hn::Rebind<uint16_t, decltype(d)> narrow;
    const auto bits =
        hn::BitCast(narrow, hn::DemoteTo(hn::Rebind<HighwayType<T>, decltype(d)>(), value));
    auto* target = reinterpret_cast<uint16_t*>(to);
    count == kLanes<float> ? hn::StoreU(bits, narrow, target)
                           : hn::StoreN(bits, narrow, target, count);
  } else {
    count == kLanes<T> ? hn::StoreU(value, d, to) : hn::StoreN(value, d, to, count);
  }
}

// Calls body(offset, count) for each vector of `size` elements. Only the last can be partial, and
// the compiler sees a constant count for the others.
template <typename A, typename Body>
HWY_INLINE HWY_FLATTEN void ForVectors(int64_t size, Body body) {
  int64_t i = 0;
  for (; i + kLanes<A> <= size; i += kLanes<A>) body(i, kLanes<A>);
  if (i < size) body(i, static_cast<int>(size - i));
}

// `value` in the first `count` lanes, and `fill` in the others.
template <typename A>
HWY_INLINE Vec<A> KeepFirst(Vec<A> value, int count, A fill) {
  return count == kLanes<A> ? value
                            : hn::IfThenElse(hn::FirstN(Tag<A>(), count), value, Splat(fill));
}

template <typename From, typename To>
HWY_INLINE void ConvertDense(const From* from, int64_t size, To* to) {
  ForVectors<Acc<To>>(
      size, [&](int64_t i, int n) HWY_ATTR { StoreRounded(LoadWide(from + i, n), to + i, n); });
}

inline constexpr int64_t kStridedRun = 128;

// Copies elements that lie `step` apart into a dense array, widening them; and back.
template <typename T>
HWY_INLINE void GatherWide(const T* from, int64_t step, int64_t size, Acc<T>* to) {
  if (step == 1) {
    ConvertDense(from, size, to);
  } else if constexpr (std::is_same_v<T, Half>) {
    // Only vectors of f16 are converted by hardware. A run lets the stores land before the loads.
    T run[kStridedRun];
    for (int64_t first = 0; first < size; first += kStridedRun) {
      const int64_t count = Min(size - first, kStridedRun);
      for (int64_t i = 0; i < count; ++i) run[i] = from[(first + i) * step];
      ConvertDense(run, count, to + first);
    }
  } else {
    for (int64_t i = 0; i < size; ++i) to[i] = Widen(from[i * step]);
  }
}

template <typename T>
HWY_INLINE void ScatterRounded(const Acc<T>* from, int64_t size, T* to, int64_t step) {
  if (step == 1) {
    ConvertDense(from, size, to);
  } else if constexpr (std::is_same_v<T, Half>) {
    T run[kStridedRun];
    for (int64_t first = 0; first < size; first += kStridedRun) {
      const int64_t count = Min(size - first, kStridedRun);
      ConvertDense(from + first, count, run);
      for (int64_t i = 0; i < count; ++i) to[(first + i) * step] = run[i];
    }
  } else {
    for (int64_t i = 0; i < size; ++i) to[i * step] = RoundTo<T>(from[i]);
  }
}

// The inner loop of every matrix product here: sums[r][j] += left(r, k) * right(j, k) over k, with
// the kRows x kColumns sums in registers. Each loaded vector is used kRows or kColumns times.
template <typename A, int kRows, int kColumns, typename Left, typename Right>
HWY_INLINE void MultiplyTile(Vec<A> (&sums)[kRows][kColumns], int64_t depth, Left left,
                             Right right) {
  for (int64_t k = 0; k < depth; ++k) {
    Vec<A> lefts[kRows];
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) lefts[r] = left(r, k);
#pragma GCC unroll 16
    for (int j = 0; j < kColumns; ++j) {
      Vec<A> value = right(j, k);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE2
      asm("" : "+v"(value.raw));  // GCC would otherwise load it again for every row.
#endif
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) sums[r][j] = hn::MulAdd(lefts[r], value, sums[r][j]);
    }
  }
}

}  // namespace keel::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // KEEL_KERNELS_COMMON_CPU_SIMD_INL_H_
