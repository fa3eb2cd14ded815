#include "benchmarks/harness/ceilings.h"
#include "kernels/common/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "benchmarks/harness/cpu_ceilings.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h, which includes this file again for each instruction set.
#include "hwy/highway.h"
#include "kernels/common/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::benchmarks::HWY_NAMESPACE {

using namespace internal::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

void Read(float* zeros, int64_t count) {
  Vec<float> any = Splat(0.0F);
  for (int64_t i = 0; i < count; i += 16) {
    __builtin_prefetch(zeros + i + 1024);
    for (int k = 0; k < 16; k += kLanes<float>) any = hn::Or(any, LoadWide(zeros + i + k));
  }
  if (hn::ReduceSum(Tag<float>(), any) != 0) *zeros = 1;
}

double Multiply(float* zeros) {
  constexpr int kChains = 12, kSteps = 1 << 18;
  const Vec<float> x = Splat(zeros[kChains]);
  Vec<float> sums[kChains], total = x;
  for (int i = 0; i < kChains; ++i) sums[i] = Splat(zeros[i]);
  for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
    for (Vec<float>& sum : sums) sum = hn::MulAdd(sum, x, x);
  }
  for (const Vec<float>& sum : sums) total = hn::Add(total, sum);
  if (hn::ReduceSum(Tag<float>(), total) != 0) *zeros = 1;
  return 2.0 * kChains * kSteps * kLanes<float>;
}

}  // namespace keel::benchmarks::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keel::benchmarks {

HWY_EXPORT(Read);
HWY_EXPORT(Multiply);

void ReadOnCpu(float* zeros, int64_t count) { HWY_DYNAMIC_DISPATCH(Read)(zeros, count); }
double MultiplyOnCpu(float* zeros) { return HWY_DYNAMIC_DISPATCH(Multiply)(zeros); }

}  // namespace keel::benchmarks
#endif
