// Kernels that do nothing but read, or nothing but multiply. They take memory that holds zeros.

#ifndef KEEL_BENCHMARKS_HARNESS_CEILINGS_H_
#define KEEL_BENCHMARKS_HARNESS_CEILINGS_H_

#include <cstdint>

namespace keel::benchmarks {

// The tensor-core ceilings are those of mma.sync, which Keel uses. Hopper's wgmma reaches more.
enum class Ceiling : uint8_t { kRead, kF32, kTf32, kF16 };

inline constexpr int kCeilingThreads = 256;
inline constexpr int kCeilingSteps = 1 << 13;  // Instructions of each thread.

// kRead reads that many 16-byte vectors.
using CeilingKernel = void (*)(float* zeros, int64_t vectors);
CeilingKernel GetCeilingKernel(Ceiling kind);

// `count` is a multiple of 64.
void ReadOnCpu(float* zeros, int64_t count);
// Returns how many floating-point operations it did.
double MultiplyOnCpu(float* zeros);

}  // namespace keel::benchmarks

#endif  // KEEL_BENCHMARKS_HARNESS_CEILINGS_H_
