// Steps on the CPU, compiled for each instruction set. A family's source defines
// KEEL_VECTORISE_STEPS first, and ends with KEEL_CPU_STEP(Step) for each of its steps.

#if defined(KEEL_KERNELS_COMMON_CPU_STEP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_KERNELS_COMMON_CPU_STEP_INL_H_
#undef KEEL_KERNELS_COMMON_CPU_STEP_INL_H_
#else
#define KEEL_KERNELS_COMMON_CPU_STEP_INL_H_
#endif

#include <algorithm>

#include "kernels/common/cpu/simd-inl.h"
#include "kernels/common/step.h"

HWY_BEFORE_NAMESPACE();
namespace keel::internal::HWY_NAMESPACE {

struct SoloTeam {
  static constexpr int size() { return 1; }
  static constexpr int lane() { return 0; }
  template <typename T>
  static T Sum(T value) {
    return value;
  }
  template <typename T>
  static T Least(T value) {
    return value;
  }
  static void Sync() {}

  // Of prepared rows, which are whole pairs of vectors. The compiler's own reduction would add its
  // lanes one at a time.
  template <typename A>
  static A SquaredDistance(const A* a, const A* b, int width) {
    A total = 0;
    for (int begin = 0; begin < width; begin += kTermsInSum) {
      Vec<A> even = Splat<A>(0), odd = even;
      for (int k = begin; k < std::min(begin + kTermsInSum, width); k += 2 * kLanes<A>) {
        const Vec<A> x = hn::Sub(LoadWide(a + k), LoadWide(b + k)),
                     y = hn::Sub(LoadWide(a + k + kLanes<A>), LoadWide(b + k + kLanes<A>));
        even = hn::MulAdd(x, x, even);
        odd = hn::MulAdd(y, y, odd);
      }
      total += hn::ReduceSum(Tag<A>(), hn::Add(even, odd));
    }
    return total;
  }

  template <typename Test, typename Body>
  static void Where(int count, Test test, Body body) {
    for (int base = 0; base < count; base += 64) {
      const int end = std::min(base + 64, count);
      int found = 0;
      for (int j = base; j < end; ++j) found |= test(j);
      if (found == 0) continue;
      // Listed without a branch, which could not be predicted.
      int passed[64], size = 0;
      for (int j = base; j < end; ++j) {
        passed[size] = j;
        size += test(j);
      }
      for (int i = 0; i < size; ++i) body(passed[i]);
    }
  }
};

inline constexpr int kStepBatch = 1024;

// A step may specialise this, to do up to kStepBatch items at once. False leaves them to the step.
template <typename Step>
struct Batched {
  static bool Run(const Step& /*step*/, int64_t /*first*/, int /*count*/) { return false; }
};

// Flattening brings the step's code, which has no instruction set of its own, under this one's.
template <typename Step>
HWY_FLATTEN void RunItems(const Step& shared, int64_t begin, int64_t end) {
  const Step step = shared;  // The compiler can see that no store changes a local copy.
  for (int64_t first = begin; first < end; first += kStepBatch) {
    const int count = static_cast<int>(std::min<int64_t>(kStepBatch, end - first));
    if (Batched<Step>::Run(step, first, count)) continue;
    for (int i = 0; i < count; ++i) step(first + i, SoloTeam{});
  }
}

}  // namespace keel::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keel::internal {

template <typename Step>
void RunStepOnCpu(const Step& step, int64_t begin, int64_t end) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(RunItems<Step>)(step, begin, end);
}

}  // namespace keel::internal

#define KEEL_CPU_STEP(...) template void RunStepOnCpu(const __VA_ARGS__&, int64_t, int64_t);
#endif

#endif  // KEEL_KERNELS_COMMON_CPU_STEP_INL_H_
