// Steps and scatters on the CPU, compiled for each instruction set. Random accesses are prefetched.

#define KEEL_VECTORISE_STEPS

#include <algorithm>

#include "kernels/common/cpu/targets.h"
#include "kernels/pair_gather/cpu/kernels.h"
#include "kernels/pair_gather/cpu/sorted_triplets.h"
#include "kernels/pair_gather/steps/all.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/pair_gather/cpu/steps.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h, which includes this file again for each instruction set.
#include "hwy/highway.h"
#include "kernels/common/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::internal::pair_gather::HWY_NAMESPACE {

using namespace internal::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

constexpr int kBatch = 1024;  // Addresses worked out before any is used.
constexpr int kAhead = 32;    // About as many cache misses as a core can have in flight.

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

// Lookup::Offset for entries [first, first + count). Nearly all batches are dense and wholly good,
// and those take one vectorised pass.
template <typename Index>
HWY_INLINE bool PlainOffsets(const Lookup& lookup, int64_t first, int count, int64_t* offsets) {
  const Indices& indices = lookup.indices;
  const AnyArray &a = indices.lists[0], &b = indices.lists[indices.axes - 1];
  if (a.dtype != DTypeOf<Index>() || b.dtype != a.dtype || a.stride != 1 || b.stride != 1)
    return false;
  const Index *rows = &a.At<Index>(first), *columns = &b.At<Index>(first);
  const uint64_t first_row = lookup.first_row, height = lookup.rows,
                 width = indices.faults.site.limits[indices.axes - 1];
  const uint64_t row_stride = lookup.row_stride,
                 column_stride = indices.axes == 1 ? 0 : lookup.column_stride;
  uint64_t bad = 0;
  for (int i = 0; i < count; ++i) {
    const uint64_t row = static_cast<uint64_t>(rows[i]) - first_row, column = columns[i];
    bad |= uint64_t{row >= height} | uint64_t{column >= width};
    offsets[i] = static_cast<int64_t>(row * row_stride + column * column_stride);
  }
  return bad == 0;
}

HWY_INLINE bool PlainOffsets(const Lookup& lookup, int64_t first, int count, int64_t* offsets) {
  return PlainOffsets<int64_t>(lookup, first, count, offsets) ||
         PlainOffsets<int32_t>(lookup, first, count, offsets);
}

template <typename Step>
HWY_INLINE bool RunPlain(const Step&, int64_t, int) {
  return false;
}

HWY_INLINE bool RunPlain(const GatherKeys& step, int64_t first, int count) {
  return PlainOffsets(step.lookup, first, count, reinterpret_cast<int64_t*>(step.keys + first));
}

template <typename A>
HWY_INLINE bool RunPlain(const TripletTerms<A>& step, int64_t first, int count) {
  if (step.largest_class < kLeastSortedClass) return false;
  for (int64_t r = first; r < first + count; ++r) {
    const bool large = step.band.classes.of[step.band.first + r].size >= kLeastSortedClass;
    step.SetClassAside(r, SoloTeam{});
    step.Finish(r, SoloTeam{}, large ? CountBySorting(step, r) : step.CountOneByOne(r, SoloTeam{}));
  }
  return true;
}

template <typename Unit>
HWY_INLINE bool RunPlain(const Gather<Unit>& step, int64_t first, int count) {
  int64_t offsets[kBatch + kAhead];
  if (!PlainOffsets(step.lookup, first, count, offsets)) return false;
  std::fill_n(offsets + count, kAhead, 0);
  const Unit* matrix = step.matrix;
  const int64_t width = step.width, stride = step.lookup.column_stride;
  Unit* out = step.out + first * width;
  for (int i = 0; i < kAhead; ++i) __builtin_prefetch(matrix + offsets[i]);
  for (int i = 0; i < count; ++i, out += width) {
    __builtin_prefetch(matrix + offsets[i + kAhead]);
    if (width == 1) {
      *out = matrix[offsets[i]];
    } else {
      for (int64_t k = 0; k < width; ++k) out[k] = matrix[offsets[i] + k * stride];
    }
  }
  return true;
}

// Flattening brings the step's code, which has no instruction set of its own, under this one's.
template <typename Step>
HWY_FLATTEN void RunItems(const Step& shared, int64_t begin, int64_t end) {
  const Step step = shared;  // The compiler can see that no store changes a local copy.
  for (int64_t first = begin; first < end; first += kBatch) {
    const int count = static_cast<int>(std::min<int64_t>(kBatch, end - first));
    if (RunPlain(step, first, count)) continue;
    for (int i = 0; i < count; ++i) step(first + i, SoloTeam{});
  }
}

template <typename Types, typename Terms = Types::first_type, typename Sum = Types::second_type>
HWY_FLATTEN void ScatterItems(const uint64_t* keys, int64_t size, const Terms& shared,
                              int64_t begin, int64_t end, Sum* target) {
  const Terms terms = shared;
  const int64_t width = terms.width;
  for (int64_t first = 0; first < size; first += kBatch) {
    int mine[kBatch], count = 0;
    const uint64_t* batch = keys + first;
    for (int i = 0; i < std::min<int64_t>(kBatch, size - first); ++i) {
      mine[count] = i;
      count += batch[i] - begin < static_cast<uint64_t>(end - begin);
    }
    for (int i = -kAhead; i < count; ++i) {
      if (i + kAhead < count) __builtin_prefetch(target + batch[mine[i + kAhead]] * width, 1);
      if (i < 0) continue;
      const uint64_t key = batch[mine[i]];
      const int64_t entry = first + mine[i];
      auto* row = target + key * width;
      if (width == 1) {
        *row += terms(entry, key, 0);
        continue;
      }
      KEEL_SIMD()
      for (int64_t k = 0; k < width; ++k) row[k] += terms(entry, key, k);
    }
  }
}

}  // namespace keel::internal::pair_gather::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keel::internal::pair_gather {

template <typename Step>
void RunStepOnCpu(const Step& step, int64_t begin, int64_t end) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(RunItems<Step>)(step, begin, end);
}

template <typename Terms, typename Sum>
void ScatterRange(const uint64_t* keys, int64_t size, const Terms& terms, int64_t begin,
                  int64_t end, Sum* target) {
  using Types = std::pair<Terms, Sum>;  // Highway's macro takes no comma.
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(ScatterItems<Types>)(keys, size, terms, begin, end, target);
}

#define KEEL_INSTANTIATE(Step) template void RunStepOnCpu(const Step&, int64_t, int64_t);
KEEL_STEPS(KEEL_INSTANTIATE)
#define KEEL_SCATTERS(A, Sum)                                                                  \
  template void ScatterRange(const uint64_t*, int64_t, const ArrayTerms<A>&, int64_t, int64_t, \
                             Sum*);                                                            \
  template void ScatterRange(const uint64_t*, int64_t, const PairTerms<A>&, int64_t, int64_t, Sum*)
KEEL_SCATTERS(float, float);
KEEL_SCATTERS(float, double);
KEEL_SCATTERS(double, double);

}  // namespace keel::internal::pair_gather
#endif
