// Inline PTX. The simulator proves each warp-level instruction here on CUTLASS or CUB first.

#ifndef KEEL_KERNELS_COMMON_CUDA_PTX_CUH_
#define KEEL_KERNELS_COMMON_CUDA_PTX_CUH_

#include <cstdint>
#include <type_traits>

#include "kernels/common/scalar.h"
#include "kernels/common/softmax.h"

namespace keel::internal {

// cp.async, bf16 arithmetic and tf32 came with sm_80.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
inline constexpr bool kAmpere = true;
#else
inline constexpr bool kAmpere = false;
#endif

inline constexpr uint32_t kWholeWarp = 0xFFFFFFFF;

inline constexpr float kLog2E = 1.44269504F;

// 2^x in one special-function operation, to 2 ulp.
__device__ __forceinline__ float FastExp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}

// 1 / x in one special-function operation, to 1 ulp.
__device__ __forceinline__ float FastReciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}

// Two 16-bit floats in a word, the first in the low half.
template <typename T>
__device__ __forceinline__ uint32_t PackPair(float low, float high) {
  uint32_t word;
  if constexpr (!kAmpere) {
    word = RoundTo<T>(low).bits | uint32_t{RoundTo<T>(high).bits} << 16;
  } else if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

template <typename T>
__device__ __forceinline__ float PairElement(uint32_t word, int which) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    float value;
    if (which == 0) {
      asm("shl.b32 %0, %1, 16;" : "=f"(value) : "r"(word));
    } else {
      asm("and.b32 %0, %1, 0xFFFF0000;" : "=f"(value) : "r"(word));
    }
    return value;
  } else {
    T low, high;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(low.bits), "=h"(high.bits) : "r"(word));
    return Widen(which == 0 ? low : high);
  }
}

// A NaN loses to a number.
template <typename T>
__device__ __forceinline__ uint32_t MaxOfPairs(uint32_t a, uint32_t b) {
  if constexpr (!kAmpere) {
    a = PackPair<T>(fmaxf(PairElement<T>(a, 0), PairElement<T>(b, 0)),
                    fmaxf(PairElement<T>(a, 1), PairElement<T>(b, 1)));
  } else if constexpr (std::is_same_v<T, Half>) {
    asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The value, which the compiler must then keep in a register. Otherwise it may work it out again in
// every turn of a loop.
template <typename T>
__device__ __forceinline__ T InRegister(T value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

// Starts copying `valid` bytes to a SharedAddress() and filling the rest of kBytes with zeros. Both
// addresses are aligned to kBytes. With no valid bytes, `global` is not read. Before sm_80 the copy
// is done on return.
template <int kBytes>
__device__ __forceinline__ void CopyAsync(uint32_t shared, const void* global, int valid = kBytes) {
  if constexpr (!kAmpere) {
    using Bits = std::conditional_t<kBytes == 16, uint4, uint32_t>;
    static_assert(sizeof(Bits) == kBytes);
    void* to = __cvta_shared_to_generic(shared);
    *static_cast<Bits*>(to) = valid == kBytes ? *static_cast<const Bits*>(global) : Bits{};
    for (int i = 0; i < valid % kBytes; ++i)
      static_cast<char*>(to)[i] = static_cast<const char*>(global)[i];
  } else if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
                 "r"(valid)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared), "l"(global),
                 "n"(kBytes), "r"(valid)
                 : "memory");
  }
}

__device__ __forceinline__ void CommitCopies() {
  if constexpr (kAmpere) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for this thread's copies, except the latest kPending groups.
template <int kPending>
__device__ __forceinline__ void WaitForCopies() {
  if constexpr (kAmpere) asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads four 8 x 16-byte matrices. Lane 8 m + r points at row r of matrix m. Lane l receives word
// l % 4 of row l / 4 of each, or of its transpose as a matrix of 16-bit elements.
template <bool kTransposed>
__device__ __forceinline__ void LoadMatrices(uint32_t (&out)[4], const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(SharedAddress(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(SharedAddress(row))
                 : "memory");
  }
}

// Splits an f32 into a head rounded to tf32 and the exact remainder.
__device__ __forceinline__ void SplitForTf32(uint32_t word, uint32_t& head, uint32_t& rest) {
  head = (word + 0x1000) & 0xFFFFE000;
  asm("sub.f32 %0, %1, %2;" : "=r"(rest) : "r"(word), "r"(head));
}

// sum = a b + c on tensor cores, where T = float means tf32. See mma.cuh for the layout.
template <typename T>
__device__ __forceinline__ void MultiplyAdd(float (&sum)[4], const uint32_t (&a)[4],
                                            const uint32_t (&b)[2], const float (&c)[4]) {
#define KEEL_MMA(shape, type)                                                                   \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                                   \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"                \
      : "=f"(sum[0]), "=f"(sum[1]), "=f"(sum[2]), "=f"(sum[3])                                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "f"(c[0]), "f"(c[1]), \
        "f"(c[2]), "f"(c[3]))
  if constexpr (!kAmpere) {
    sum[0] = sum[1] = sum[2] = sum[3] = kNaN<float>;  // Launchers choose other kernels there.
  } else if constexpr (std::is_same_v<T, float>) {
    KEEL_MMA("m16n8k8", "tf32");
  } else if constexpr (std::is_same_v<T, Half>) {
    KEEL_MMA("m16n8k16", "f16");
  } else {
    KEEL_MMA("m16n8k16", "bf16");
  }
#undef KEEL_MMA
}

}  // namespace keel::internal

#endif  // KEEL_KERNELS_COMMON_CUDA_PTX_CUH_
