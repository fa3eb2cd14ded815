// 16 bytes of elements, moved by one instruction.

#ifndef KEEL_KERNELS_COMMON_CUDA_VECTOR_CUH_
#define KEEL_KERNELS_COMMON_CUDA_VECTOR_CUH_

#include "kernels/common/cuda/ptx.cuh"

namespace keel::internal {

__device__ __forceinline__ bool Aligned(const void* pointer, int bytes = 16) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// How many elements lie between `pointer` and the previous 16-byte boundary.
template <typename T>
__device__ __forceinline__ int Misalignment(const T* pointer) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(pointer) % 16 / sizeof(T));
}

template <typename T>
struct Vector {
  static constexpr int kSize = 16 / sizeof(T);

  // `from` is aligned.
  __device__ static Vector Load(const T* from) {
    const uint4 v = *reinterpret_cast<const uint4*>(from);
    return {{v.x, v.y, v.z, v.w}};
  }
  __device__ void Store(T* to) const {
    *reinterpret_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
  }

  __device__ static Vector From(const Acc<T> (&values)[kSize]) {
    Vector v;
    KEEL_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (sizeof(T) == 2) {
        v.words[i] = PackPair<T>(values[2 * i], values[2 * i + 1]);
      } else if constexpr (sizeof(T) == 4) {
        v.words[i] = __float_as_uint(values[i]);
      } else {
        v.words[i] = i % 2 == 0 ? __double2loint(values[i / 2]) : __double2hiint(values[i / 2]);
      }
    }
    return v;
  }

  __device__ Acc<T> operator[](int i) const {
    if constexpr (sizeof(T) == 2) {
      return PairElement<T>(words[i / 2], i % 2);
    } else if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words[i]);
    } else {
      return __hiloint2double(words[2 * i + 1], words[2 * i]);
    }
  }

  // Of all their elements, leaving out NaNs.
  template <int kCount>
  __device__ static Acc<T> Largest(const Vector (&vectors)[kCount]) {
    if constexpr (sizeof(T) == 2) {
      uint32_t pair = vectors[0].words[0];
      KEEL_UNROLL
      for (int i = 1; i < 4 * kCount; ++i) pair = MaxOfPairs<T>(pair, vectors[i / 4].words[i % 4]);
      return fmaxf(PairElement<T>(pair, 0), PairElement<T>(pair, 1));
    } else {
      Acc<T> largest = vectors[0][0];
      KEEL_UNROLL
      for (int i = 1; i < kSize * kCount; ++i)
        largest = fmax(largest, vectors[i / kSize][i % kSize]);
      return largest;
    }
  }

  uint32_t words[4];
};

// Calls use(i, from[i] widened) for each i below kCount. It loads whole vectors where it can.
template <int kCount, typename T, typename Use>
__device__ __forceinline__ void ForElements(const T* from, Use use) {
  constexpr int kSize = Vector<T>::kSize;
  if (kCount % kSize == 0 && Aligned(from)) {
    KEEL_UNROLL
    for (int first = 0; first + kSize <= kCount; first += kSize) {
      const Vector<T> vector = Vector<T>::Load(from + first);
      KEEL_UNROLL
      for (int i = 0; i < kSize; ++i) use(first + i, vector[i]);
    }
  } else {
    KEEL_UNROLL
    for (int i = 0; i < kCount; ++i) use(i, Widen(from[i]));
  }
}

}  // namespace keel::internal

#endif  // KEEL_KERNELS_COMMON_CUDA_VECTOR_CUH_
