#include "distributed/classes.h"

#include "absl/strings/str_cat.h"
#include "guards/status_macros.h"
#include "kernels/checks/internal/fingerprint.h"

namespace keel::internal {
namespace {

std::string DescribeMismatch(const Fault& fault) {
  return absl::StrCat("the ranks disagree: the labels or weights of rank ", fault.position,
                      " differ from those of rank 0. With the classes split, every rank needs the "
                      "same rows.");
}
constexpr FaultKind kMismatch = {
    .plural = "ranks", .names = {"labels"}, .describe = DescribeMismatch, .invalid = true};

}  // namespace

std::string Describe(const CrossEntropyOptions& o) {
  return absl::StrCat(", reduction ", o.reduction, ", ignore_index ", o.ignore_index,
                      ", label_smoothing ", o.label_smoothing, ", softcap ", o.softcap, ", z_loss ",
                      o.z_loss);
}

absl::StatusOr<TensorView> ShareLabels(Member& member, Operation& op, int ranks,
                                       const TensorView& labels, const TensorView& weight) {
  KEEL_ASSIGN_OR_RETURN(TensorView hashes, member.Allocate(DType::kI64, {ranks}));
  const TensorView mine = hashes.Slice(0, member.rank, member.rank + 1);
  KEEL_RETURN_IF_ERROR(Fingerprint(op, {labels, weight}, mine.as<int64_t>()));
  member.Plan(Transfer::Kind::kAllGather, mine, hashes);
  return hashes;
}

absl::Status CheckSameLabels(Operation& op, const TensorView& hashes) {
  return CheckAllEqual(op, hashes.as<int64_t>(), static_cast<int>(hashes.size()), kMismatch);
}

}  // namespace keel::internal
