// A "step" is a kernel that is written once for both back ends: a struct of arguments whose
// operator()(item, team) does one item, such as a pair or a row. run_step.h runs it, and a family
// compiles it with cuda/step.cuh and cpu/step-inl.h.
//
// On a GPU a team is 1 to 256 threads, which stride over the item's elements together. On the CPU
// it is one thread, and the same loops are vectorised for the instruction set found at run time. It
// has
//   lane(), size()        this thread's place in the team
//   Sum(x), Least(x)      over the team, for every member
//   Sync()                orders the members' memory accesses
//   Where(n, test, body)  the whole team calls body(j) for each j < n that passes; a warp at most

#ifndef KEEL_KERNELS_COMMON_STEP_H_
#define KEEL_KERNELS_COMMON_STEP_H_

#include "kernels/common/scalar.h"

#define KEEL_PRAGMA(text) _Pragma(#text)

// Goes before a loop whose iterations are independent, but for any reductions named.
#if defined(__CUDA_ARCH__)
#define KEEL_SIMD(...) _Pragma("unroll 4")
#elif defined(KEEL_VECTORISE_STEPS)
#define KEEL_SIMD(...) KEEL_PRAGMA(omp simd __VA_ARGS__)
#else
#define KEEL_SIMD(...)
#endif

#ifdef __CUDACC__
#define KEEL_STEP          \
  template <typename Team> \
  __device__ __forceinline__
#else
#define KEEL_STEP template <typename Team>
#endif

namespace keel::internal {

inline constexpr int kStepThreads = 256;

// Teams have 2^team_bits threads: at most a warp, or the whole block.
template <typename Step>
using StepKernel = void (*)(Step, int64_t items, int team_bits);
template <typename Step>
StepKernel<Step> GetStepKernel();

// Does items [begin, end) on the calling thread.
template <typename Step>
void RunStepOnCpu(const Step& step, int64_t begin, int64_t end);

// Blocks of this many keep a long sum's rounding from adding up.
inline constexpr int kTermsInSum = 1024;

// The team's sum of term(k) over [0, size).
template <typename A, typename Team, typename Term>
KEEL_HOST_DEVICE A SumInBlocks(Team team, int size, Term term) {
  A total = 0;
  for (int begin = 0; begin < size; begin += kTermsInSum) {
    A sum = 0;
    const int end = Min(begin + kTermsInSum, size);
    KEEL_SIMD(reduction(+ : sum))
    for (int k = begin + team.lane(); k < end; k += team.size()) sum += term(k);
    total += sum;
  }
  return team.Sum(total);
}

}  // namespace keel::internal

#endif  // KEEL_KERNELS_COMMON_STEP_H_
