#include "guards/internal/cuda/known_answer.h"

namespace keel::internal {
namespace {

__global__ void WriteKnownAnswers(float* out, uint32_t seed) {
  const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
  out[index] = KnownAnswer(index, seed);
}

}  // namespace

KnownAnswerKernel GetKnownAnswerKernel() { return WriteKnownAnswers; }

}  // namespace keel::internal
