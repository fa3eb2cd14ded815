#include "kernels/checks/checks.h"

#include <atomic>
#include <bit>
#include <limits>

#include "absl/strings/str_format.h"
#include "guards/operation.h"
#include "guards/status_macros.h"
#include "kernels/checks/internal/fingerprint.h"
#include "kernels/checks/internal/scans.h"
#include "kernels/common/dispatch.h"
#include "kernels/common/label_faults.h"
#include "kernels/common/layout.h"

namespace keel {
namespace internal::checks {
namespace {

constexpr int64_t kCpuTaskElements = 1 << 16;

constexpr FaultKind kIndices = {"indices", {"indices"}};

std::string DescribeProbability(const Fault& fault) {
  constexpr const char* kIntervals[] = {"[0, 1]", "[0, inf)", "(0, inf)"};
  // Nine digits tell every f32 from 1.
  return absl::StrFormat("%s = %.9g is outside %s. %d of %d values %s out of range.", fault.Place(),
                         std::bit_cast<double>(fault.value), kIntervals[fault.site.detail],
                         fault.count, fault.site.total, fault.count == 1 ? "is" : "are");
}
constexpr FaultKind kProbabilities = {
    .plural = "values", .names = {"values"}, .describe = DescribeProbability, .real = true};

template <typename Scan>
absl::Status Run(OnCuda, Operation& op, const Scan& scan, int64_t size) {
  return op.Launch(GetScanKernel<Scan>(),
                   {CeilDiv(size, kScanThreads * kScanElementsPerThread), kScanThreads}, scan,
                   size);
}

template <typename Scan>
absl::Status Run(OnCpu, Operation& op, const Scan& scan, int64_t size) {
  return op.ForRanges(size, kCpuTaskElements, [&](int64_t begin, int64_t end, int) {
    if constexpr (std::is_same_v<Scan, FingerprintScan>) {
      uint64_t sum = 0;
      for (int64_t i = begin; i < end; ++i) sum += scan.Visit(i, scan.Load(i));
      std::atomic_ref(*scan.sum) += sum;
    } else {
      if constexpr (!std::is_same_v<Scan, EqualityScan>) {
        if (AllGood(scan, begin, end)) return;
      }
      for (int64_t i = begin; i < end; ++i) scan.Visit(i, scan.Load(i));
    }
  });
}

template <typename Scan>
absl::Status Run(Operation& op, const Scan& scan, int64_t size) {
  return Dispatch(op, [&](auto backend) { return Run(backend, op, scan, size); });
}

bool Holds(DType dtype, int64_t value) {
  return dtype == DType::kI64 || value == (dtype == DType::kI32 ? static_cast<int32_t>(value)
                                                                : static_cast<uint8_t>(value));
}

}  // namespace
}  // namespace internal::checks

using namespace internal;          // NOLINT(google-build-using-namespace)
using namespace internal::checks;  // NOLINT(google-build-using-namespace)

absl::Status CheckIndices(Context& context, const TensorView& indices, int64_t limit,
                          const IndexCheckOutputs& outputs, const IndexCheckOptions& options) {
  Operation op(context, options.operation);
  const Argument input{options.name, indices}, cleaned{"cleaned", outputs.cleaned, &indices},
      bad{"bad", outputs.bad};
  KEEL_RETURN_IF_ERROR(op.Check({input}, {cleaned, bad}));
  KEEL_RETURN_IF_ERROR(op.Expect(input, kLabelTypes));
  KEEL_RETURN_IF_ERROR(op.ExpectIfGiven(cleaned, {indices.dtype, DType::kI64}, indices.shape));
  KEEL_RETURN_IF_ERROR(op.ExpectIfGiven(bad, {DType::kU8}, indices.shape));
  if (limit < 0) return op.Invalid("limit is ", limit, "; expected 0 or more.");
  const int64_t ignored = options.ignore_index.value_or(0);
  if (cleaned.view.present() && !Holds(cleaned.view.dtype, ignored))
    return op.Invalid("cleaned is ", Name(cleaned.view.dtype), ", which cannot hold ", ignored,
                      ".");
  if (cleaned.view.present() && limit == 0 && !options.ignore_index)
    return op.Invalid("limit is 0, so there is no index to put in a bad one's place.");

  FaultSite site = options.ignore_index ? LabelSite(indices, limit, ignored)
                                        : SiteOver(indices, {.kind = &kIndices, .limits = {limit}});
  site.wraps = options.wrap_negative;
  site.name = options.name;
  const uint64_t shift = options.wrap_negative ? limit : 0;
  KEEL_ASSIGN_OR_RETURN(const AnyArray flat, FlatInput(op, indices));
  KEEL_ASSIGN_OR_RETURN(const TensorView flat_cleaned, FlatOutput(op, cleaned.view));
  KEEL_ASSIGN_OR_RETURN(const TensorView flat_bad, FlatOutput(op, bad.view));
  const IndexScan scan{flat,    AsArray(flat_cleaned), AsArray(flat_bad),
                       shift,   shift + limit,         options.ignore_index.has_value(),
                       ignored, op.Faults(site)};
  KEEL_RETURN_IF_ERROR(Run(op, scan, indices.size()));
  KEEL_RETURN_IF_ERROR(Convert(op, cleaned.view, flat_cleaned));
  return Convert(op, bad.view, flat_bad);
}

absl::Status CheckProbabilities(Context& context, const TensorView& values,
                                const ProbabilityCheckOptions& options) {
  Operation op(context, options.operation);
  KEEL_RETURN_IF_ERROR(op.Check({{options.name, values}}, {}));
  KEEL_RETURN_IF_ERROR(op.Expect({options.name, values}, kFloatTypes));
  const Interval interval = options.interval;
  if (interval > Interval::kPositive) return op.Invalid("interval is none of the three.");
  const FaultSite site = SiteOver(values, {.kind = &kProbabilities,
                                           .limits = {interval == Interval::kZeroToOne},
                                           .detail = static_cast<int>(interval),
                                           .name = options.name});
  KEEL_ASSIGN_OR_RETURN(const AnyArray flat, FlatInput(op, values));
  return WithAccumulator(values.dtype, [&]<typename A>(A) {
    using Limits = std::numeric_limits<A>;
    return Run(
        op,
        IntervalScan<A>{flat, interval == Interval::kPositive ? Limits::denorm_min() : 0,
                        interval == Interval::kZeroToOne ? 1 : Limits::max(), op.Faults(site)},
        values.size());
  });
}

absl::Status internal::Fingerprint(Operation& op, std::initializer_list<TensorView> tensors,
                                   int64_t* hash) {
  KEEL_RETURN_IF_ERROR(op.Zero(hash, sizeof *hash));
  FingerprintScan scan{.sum = reinterpret_cast<uint64_t*>(hash)};
  for (const TensorView& tensor : tensors) {
    if (!tensor.present()) continue;
    KEEL_ASSIGN_OR_RETURN(scan.values, FlatInput(op, tensor));
    KEEL_RETURN_IF_ERROR(Run(op, scan, tensor.size()));
    scan.first_place += tensor.size();
  }
  return absl::OkStatus();
}

absl::Status internal::CheckAllEqual(Operation& op, const int64_t* hashes, int64_t count,
                                     const FaultKind& kind) {
  return Run(op, EqualityScan{hashes, op.Faults({.kind = &kind, .total = count})}, count);
}

}  // namespace keel
