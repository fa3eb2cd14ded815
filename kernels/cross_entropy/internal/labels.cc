#include "kernels/cross_entropy/labels.h"

#include <algorithm>

#include "guards/operation.h"
#include "guards/status_macros.h"
#include "kernels/common/label_faults.h"
#include "kernels/common/layout.h"

namespace keel {

absl::StatusOr<LabelReport> ValidateLabels(Context& context, const TensorView& labels,
                                           int64_t classes, const ValidateLabelsOptions& options) {
  constexpr int64_t kMaxClasses = int64_t{1} << 28, kPiece = 1 << 20;
  Operation op(context, "validate_labels");
  KEEL_RETURN_IF_ERROR(op.Check({{"labels", labels}}, {}));
  KEEL_RETURN_IF_ERROR(op.Expect({"labels", labels}, internal::kLabelTypes));
  if (classes < 1 || classes > kMaxClasses)
    return op.Invalid("classes is ", classes, "; expected 1 to ", kMaxClasses, ".");
  KEEL_ASSIGN_OR_RETURN(const TensorView dense, internal::DenseInput(op, labels, labels.dtype));

  // A record of its own, which leaves the context's alone.
  FaultRecord record = {};
  uint32_t raised = 0;
  const FaultSink faults{
      &record, &raised, 1,
      op.Faults(internal::LabelSite(labels, classes, options.ignore_index)).site};
  LabelReport report{.class_counts = std::vector<int64_t>(classes)};
  std::vector<int64_t> storage(std::min(labels.size(), kPiece));
  const internal::AnyArray piece{storage.data(), 1, labels.dtype};
  for (int64_t begin = 0; begin < labels.size(); begin += kPiece) {
    const int64_t count = std::min(kPiece, labels.size() - begin), size = SizeOf(labels.dtype);
    KEEL_RETURN_IF_ERROR(op.Read(storage.data(), dense.as<char>() + begin * size, count * size));
    for (int64_t i = 0; i < count; ++i) {
      const int64_t label = piece.Index(i);
      if (label == options.ignore_index) {
        ++report.ignored;
      } else if (faults.InRange(begin + i, label)) {
        ++report.class_counts[label];
      } else if (++report.bad_count <= options.max_listed) {
        report.bad.push_back({begin + i, label});
      }
    }
  }
  if (raised != 0)
    report.status = absl::OutOfRangeError(DecodeFault(record, op.device()).Message());
  return report;
}

}  // namespace keel
