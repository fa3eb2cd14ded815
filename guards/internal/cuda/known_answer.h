// A kernel whose every output the host can predict exactly.

#ifndef KEEL_GUARDS_INTERNAL_CUDA_KNOWN_ANSWER_H_
#define KEEL_GUARDS_INTERNAL_CUDA_KNOWN_ANSWER_H_

#include <cstdint>

#include "guards/host_device.h"

namespace keel::internal {

// Integer and floating-point arithmetic without rounding. Never 0.
KEEL_HOST_DEVICE float KnownAnswer(uint32_t index, uint32_t seed) {
  const uint32_t hash = (index + seed * 40503U) * 2654435761U;
  return static_cast<float>(hash >> 22) * static_cast<float>(hash >> 8 & 1023) + 1.0F;
}

// Writes KnownAnswer(i, seed) to out[i], one element per thread.
using KnownAnswerKernel = void (*)(float* out, uint32_t seed);
KnownAnswerKernel GetKnownAnswerKernel();

}  // namespace keel::internal

#endif  // KEEL_GUARDS_INTERNAL_CUDA_KNOWN_ANSWER_H_
