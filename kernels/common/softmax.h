// The online softmax, and the functions around it. In f32 they have no branch or call, so that a
// GPU takes one special function for each, and the CPU's compiler vectorises the loops around them.

#ifndef KEEL_KERNELS_COMMON_SOFTMAX_H_
#define KEEL_KERNELS_COMMON_SOFTMAX_H_

#include <cmath>
#include <cstdint>
#include <limits>

#include "kernels/common/scalar.h"

namespace keel::internal {

// e^x up to x = 88, -inf included, to 2 + |x| units in the last place. NaN stays NaN.
KEEL_HOST_DEVICE float Exp(float x) {
  constexpr float kLog2OfE = 1.44269504F;
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * kLog2OfE));
  return x;
#else
  // 2^n 2^f. Adding kShift rounds to the integer n and leaves its biased exponent in the low bits.
  constexpr float kShift = 0x1.8p23F + 127;
  const float shifted = x * kLog2OfE + kShift, f = x * kLog2OfE - (shifted - kShift);
  // A minimax fit on [-1/2, 1/2] with 2^0 exact.
  const float power =
      ((((0.00132647272F * f + 0.00967151281F) * f + 0.0555073374F) * f + 0.240222421F) * f +
       0.693146978F) *
          f +
      1;
  return x < -87 ? 0 : power * BitCast<float>(BitCast<uint32_t>(shifted) << 23);
#endif
}
KEEL_HOST_DEVICE double Exp(double x) { return std::exp(x); }

// For a divisor between 1 and 3.
template <typename A>
KEEL_HOST_DEVICE A QuickQuotient(A dividend, A divisor) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(A) == 4) return __fdividef(dividend, divisor);
#endif
  return dividend / divisor;
}

template <typename A>
KEEL_HOST_DEVICE A Sigmoid(A x) {
  const A small = Exp(-std::fabs(x));
  return QuickQuotient(x > 0 ? 1 : small, 1 + small);
}

// log(1 + e^x).
template <typename A>
KEEL_HOST_DEVICE A Softplus(A x) {
  const A small = Exp(-std::fabs(x)), base = x > 0 ? x : 0;
  if constexpr (sizeof(A) == 8) {
    return base + std::log1p(small);
  } else {
    // The series of 2 artanh(u). With u up to 1/3, what it leaves out is under 2e-8 of it.
    const A u = QuickQuotient(small, 2 + small), v = u * u;
    return base +
           u * (2 + v * (2.F / 3 +
                         v * (2.F / 5 +
                              v * (2.F / 7 + v * (2.F / 9 + v * (2.F / 11 + v * (2.F / 13)))))));
  }
}

// To 3e-7 of its value.
template <typename A>
KEEL_HOST_DEVICE A Tanh(A x) {
#ifndef __CUDA_ARCH__
  if constexpr (sizeof(A) == 4) {
    // A minimax fit of tanh(x) / x on [0, 9], beyond which tanh rounds to 1.
    const A v = x * x;
    const A above = (((1.34196325e-08F * v + 2.06611276e-05F) * v + 0.00349898799F) * v +
                     0.133839726F) *
                        v +
                    1,
            below =
                (((7.804652e-07F * v + 0.000329102506F) * v + 0.0258901753F) * v + 0.467172951F) *
                    v +
                1;
    return v > 81 ? std::copysign(A{1}, x) : x * (above / below);
  }
#endif
  return std::tanh(x);
}

// A log-sum-exp that takes its terms one at a time, and merges with others in any grouping.
template <typename A>
struct OnlineSoftmax {
  // Adds `times` e^x, for one exponential.
  KEEL_HOST_DEVICE void Add(A x, A times = 1) {
    const A ratio = Exp(-std::fabs(x - max));
    sum = x > max ? sum * ratio + times : sum + times * ratio;
    max = Max(max, x);
  }
  KEEL_HOST_DEVICE void Merge(const OnlineSoftmax& other) { Add(other.max, other.sum); }
  KEEL_HOST_DEVICE A LogSumExp() const { return max + std::log(sum); }  // -inf without terms.

  A max = std::numeric_limits<A>::lowest();
  A sum = 0;  // Of e^(x - max).
};

}  // namespace keel::internal

#endif  // KEEL_KERNELS_COMMON_SOFTMAX_H_
