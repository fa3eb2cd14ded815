// Arithmetic on single elements, for the host and the device alike.

#ifndef KEEL_KERNELS_COMMON_SCALAR_H_
#define KEEL_KERNELS_COMMON_SCALAR_H_

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "guards/dtype.h"
#include "guards/host_device.h"

namespace keel::internal {

// The type that sums over T are kept in.
template <typename T>
using Acc = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename A>
inline constexpr A kNaN = std::numeric_limits<A>::quiet_NaN();
template <typename A>
inline constexpr A kInfinity = std::numeric_limits<A>::infinity();

template <typename T>
KEEL_HOST_DEVICE constexpr T Min(T a, std::type_identity_t<T> b) {
  return b < a ? b : a;
}
template <typename T>
KEEL_HOST_DEVICE constexpr T Max(T a, std::type_identity_t<T> b) {
  return a < b ? b : a;
}
// For b > 0 and a >= 0.
template <typename T>
KEEL_HOST_DEVICE constexpr T CeilDiv(T a, std::type_identity_t<T> b) {
  return (a + b - 1) / b;
}
template <typename T>
KEEL_HOST_DEVICE constexpr T RoundUp(T a, std::type_identity_t<T> b) {
  return CeilDiv(a, b) * b;
}
// Whether 0 <= value < limit.
template <typename T>
KEEL_HOST_DEVICE constexpr bool InBounds(T value, std::type_identity_t<T> limit) {
  return static_cast<std::make_unsigned_t<T>>(value) < static_cast<std::make_unsigned_t<T>>(limit);
}

// Two values that a GPU moves by one instruction.
template <typename A>
struct alignas(2 * sizeof(A)) Two {
  A first, second;
};

template <typename To, typename From>
KEEL_HOST_DEVICE To BitCast(const From& from) {
  return __builtin_bit_cast(To, from);
}

KEEL_HOST_DEVICE float Widen(float x) { return x; }
KEEL_HOST_DEVICE double Widen(double x) { return x; }
KEEL_HOST_DEVICE float Widen(BFloat16 x) { return BitCast<float>(uint32_t{x.bits} << 16); }
KEEL_HOST_DEVICE float Widen(Half x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
#else
  const uint32_t magnitude = x.bits & 0x7FFF;
  const float value =
      magnitude < 0x400
          ? static_cast<float>(magnitude) * 0x1p-24F
          : BitCast<float>((magnitude << 13) + (magnitude < 0x7C00 ? 0x38000000 : 0x70000000));
  return BitCast<float>(BitCast<uint32_t>(value) | (x.bits ^ magnitude) << 16);
#endif
}

// Rounds to nearest, ties to even.
template <typename T>
KEEL_HOST_DEVICE T RoundTo(Acc<T> x) {
  if constexpr (std::is_floating_point_v<T>) {
    return x;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    BFloat16 result;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
    return result;
#else
    const auto bits = BitCast<uint32_t>(x);
    return {static_cast<uint16_t>(x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
#endif
  } else {
#ifdef __CUDA_ARCH__
    Half result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
    return result;
#else
    const float size = std::abs(x);
    const auto bits = BitCast<uint32_t>(size);
    // Adding 0.5 lets the hardware round a subnormal result to multiples of 2^-24.
    const uint32_t subnormal = BitCast<uint32_t>(size + 0.5F) - 0x3F000000,
                   normal = (bits - 0x38000000 + 0xFFF + (bits >> 13 & 1)) >> 13;
    // A mask, because a branch would be mispredicted on sparse gradients.
    const uint32_t small = -uint32_t{size < 0x1p-14F};
    const uint32_t magnitude = x != x          ? 0x7FFF
                               : size >= 65520 ? 0x7C00
                                               : (subnormal & small) | (normal & ~small);
    return {static_cast<uint16_t>(magnitude | (BitCast<uint32_t>(x) >> 16 & 0x8000))};
#endif
  }
}

// Calls function(T{}) with the C++ type of a floating-point dtype.
template <typename Function>
auto WithFloat(DType dtype, Function function) {
  if (dtype == DType::kF16) return function(Half{});
  if (dtype == DType::kBF16) return function(BFloat16{});
  return dtype == DType::kF32 ? function(float{}) : function(double{});
}

// The same with the dtype's accumulator.
template <typename Function>
auto WithAccumulator(DType dtype, Function function) {
  return dtype == DType::kF64 ? function(double{}) : function(float{});
}

// A strided array whose dtype is chosen at run time. It is for values read once per row or pair,
// where a uniform branch is cheaper than a kernel for every combination of types.
struct AnyArray {
  KEEL_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  KEEL_HOST_DEVICE int64_t Index(int64_t i) const {
    if (dtype == DType::kI64) return At<int64_t>(i);
    return dtype == DType::kI32 ? int64_t{At<int32_t>(i)} : int64_t{At<uint8_t>(i)};
  }

  KEEL_HOST_DEVICE void SetIndex(int64_t i, int64_t value) const {
    if (dtype == DType::kI64) {
      At<int64_t>(i) = value;
    } else if (dtype == DType::kI32) {
      At<int32_t>(i) = static_cast<int32_t>(value);
    } else {
      At<uint8_t>(i) = static_cast<uint8_t>(value);
    }
  }

  template <typename A>
  KEEL_HOST_DEVICE A Load(int64_t i) const {
    if (dtype == DTypeOf<A>()) return At<A>(i);
    return dtype == DType::kF16 ? Widen(At<Half>(i)) : Widen(At<BFloat16>(i));
  }

  template <typename A>
  KEEL_HOST_DEVICE void Store(int64_t i, A value) const {
    if (std::is_same_v<A, double> || dtype == DType::kF32) {
      At<A>(i) = value;
    } else if (dtype == DType::kF16) {
      At<Half>(i) = RoundTo<Half>(value);
    } else {
      At<BFloat16>(i) = RoundTo<BFloat16>(value);
    }
  }

  template <typename T>
  KEEL_HOST_DEVICE T& At(int64_t i) const {
    return static_cast<T*>(data)[i * stride];
  }

  void* data = nullptr;
  int64_t stride = 1;
  DType dtype = DType::kNone;
};

}  // namespace keel::internal

#endif  // KEEL_KERNELS_COMMON_SCALAR_H_
