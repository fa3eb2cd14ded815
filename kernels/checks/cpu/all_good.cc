// Nearly every run of elements is wholly good, which one pass of vectors shows.

#include "kernels/checks/internal/scans.h"
#include "kernels/common/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/checks/cpu/all_good.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h, which includes this file again for each instruction set.
#include "hwy/highway.h"
#include "kernels/common/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::internal::checks::HWY_NAMESPACE {

using namespace internal::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

template <typename Index>
bool IndicesOf(const IndexScan& scan, int64_t begin, int64_t end) {
  const Tag<int64_t> d;
  const hn::Rebind<Index, decltype(d)> narrow;
  const Vec<int64_t> least = Splat(-static_cast<int64_t>(scan.shift)),
                     limit = Splat(static_cast<int64_t>(scan.span - scan.shift)),
                     ignored = Splat(scan.ignored);
  const auto ignores = hn::SetMask(d, scan.ignores);
  auto bad = hn::MaskFalse(d);
  ForVectors<int64_t>(end - begin, [&](int64_t i, int n) HWY_ATTR {
    const auto loaded = hn::LoadN(narrow, &scan.indices.At<Index>(begin + i), n);
    Vec<int64_t> value;
    if constexpr (sizeof(Index) == 8) {
      value = loaded;
    } else {
      value = hn::PromoteTo(d, loaded);
    }
    const auto outside = hn::Or(hn::Lt(value, least), hn::Ge(value, limit));
    bad = hn::Or(bad, hn::AndNot(hn::And(ignores, hn::Eq(value, ignored)), outside));
  });
  return hn::AllFalse(d, bad);  // Padding can only send a good run the slow way.
}

bool Indices(const IndexScan& scan, int64_t begin, int64_t end) {
  const DType dtype = scan.indices.dtype;
  return dtype == DType::kI64   ? IndicesOf<int64_t>(scan, begin, end)
         : dtype == DType::kI32 ? IndicesOf<int32_t>(scan, begin, end)
                                : IndicesOf<uint8_t>(scan, begin, end);
}

template <typename A>
bool Values(const IntervalScan<A>& scan, int64_t begin, int64_t end) {
  const Vec<A> least = Splat(scan.least), most = Splat(scan.most);
  auto good = hn::SetMask(Tag<A>(), true);
  WithFloat(scan.values.dtype, [&]<typename T>(T) HWY_ATTR {
    if constexpr (std::is_same_v<Acc<T>, A>) {
      const T* values = &scan.values.template At<T>(begin);
      ForVectors<A>(end - begin, [&](int64_t i, int n) HWY_ATTR {
        const Vec<A> value = KeepFirst<A>(LoadWide(values + i, n), n, 1);
        good = hn::And(good, hn::And(hn::Ge(value, least), hn::Le(value, most)));
      });
    }
  });
  return hn::AllTrue(Tag<A>(), good);
}

}  // namespace keel::internal::checks::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keel::internal::checks {

HWY_EXPORT(Indices);
HWY_EXPORT_T(Floats, Values<float>);
HWY_EXPORT_T(Doubles, Values<double>);

bool AllGood(const IndexScan& scan, int64_t begin, int64_t end) {
  return scan.indices.stride == 1 && !scan.cleaned && !scan.bad &&
         HWY_DYNAMIC_DISPATCH(Indices)(scan, begin, end);
}

bool AllGood(const IntervalScan<float>& scan, int64_t begin, int64_t end) {
  return scan.values.stride == 1 && HWY_DYNAMIC_DISPATCH_T(Floats)(scan, begin, end);
}

bool AllGood(const IntervalScan<double>& scan, int64_t begin, int64_t end) {
  return scan.values.stride == 1 && HWY_DYNAMIC_DISPATCH_T(Doubles)(scan, begin, end);
}

}  // namespace keel::internal::checks
#endif
