// What each check does with one element. Shared by the CUDA and CPU kernels.

#ifndef KEEL_KERNELS_CHECKS_INTERNAL_SCANS_H_
#define KEEL_KERNELS_CHECKS_INTERNAL_SCANS_H_

#include <cstdint>

#include "guards/fault_sink.h"
#include "kernels/common/scalar.h"

namespace keel::internal::checks {

// A scan's Load(i) is apart from its Visit(i, value), so that several loads can be in flight.

struct IndexScan {
  KEEL_HOST_DEVICE int64_t Load(int64_t i) const { return indices.Index(i); }

  KEEL_HOST_DEVICE void Visit(int64_t i, int64_t value) const {
    const bool good = static_cast<uint64_t>(value) + shift < span || (ignores && value == ignored);
    if (!good) faults.Record(i, value);
    if (bad) bad.At<uint8_t>(i) = !good;
    if (cleaned) cleaned.SetIndex(i, good ? value : ignored);
  }

  AnyArray indices, cleaned, bad;
  uint64_t shift, span;  // Good values are [-shift, span - shift).
  bool ignores;
  int64_t ignored;  // 0 unless `ignores`.
  FaultSink faults;
};

template <typename A>
struct IntervalScan {
  KEEL_HOST_DEVICE A Load(int64_t i) const { return values.Load<A>(i); }

  KEEL_HOST_DEVICE void Visit(int64_t i, A value) const {
    if (!(value >= least && value <= most)) faults.Record(i, BitCast<int64_t>(double{value}));
  }

  AnyArray values;
  A least, most;
  FaultSink faults;
};

// Adds up a hash of each value and its place. Integer sums are the same in any order.
struct FingerprintScan {
  KEEL_HOST_DEVICE uint64_t Load(int64_t i) const {
    if (values.dtype >= DType::kU8) return values.Index(i);
    return values.dtype == DType::kF64 ? values.At<uint64_t>(i)
                                       : BitCast<uint32_t>(values.Load<float>(i));
  }

  KEEL_HOST_DEVICE uint64_t Visit(int64_t i, uint64_t value) const {
    return Mix(Mix(first_place + i) ^ value);
  }

  // A bijection, so that a change to one value always changes the sum.
  KEEL_HOST_DEVICE static uint64_t Mix(uint64_t x) {
    x = (x ^ x >> 31) * 0x9E3779B97F4A7C15;
    x = (x ^ x >> 29) * 0x9E3779B97F4A7C15;
    return x ^ x >> 32;
  }

  AnyArray values;
  int64_t first_place;
  uint64_t* sum;
};

struct EqualityScan {
  KEEL_HOST_DEVICE int64_t Load(int64_t i) const { return values[i]; }
  KEEL_HOST_DEVICE void Visit(int64_t i, int64_t value) const {
    if (value != values[0]) faults.Record(i, value);
  }

  const int64_t* values;
  FaultSink faults;
};

inline constexpr int kScanThreads = 256, kScanElementsPerThread = 4;
template <typename Scan>
using ScanKernel = void (*)(Scan, int64_t size);
template <typename Scan>
ScanKernel<Scan> GetScanKernel();

// On the CPU: whether vectors find nothing to report or write in [begin, end).
bool AllGood(const IndexScan& scan, int64_t begin, int64_t end);
bool AllGood(const IntervalScan<float>& scan, int64_t begin, int64_t end);
bool AllGood(const IntervalScan<double>& scan, int64_t begin, int64_t end);

}  // namespace keel::internal::checks

#endif  // KEEL_KERNELS_CHECKS_INTERNAL_SCANS_H_
