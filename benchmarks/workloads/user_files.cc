#include "benchmarks/workloads/user_files.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "benchmarks/harness/npy.h"
#include "benchmarks/workloads/families.h"
#include "guards/status_macros.h"
#include "kernels/pair_gather/pair_distances.h"

namespace keel::benchmarks {
namespace {

using enum DType;

Workload WithInputs(Workload workload, std::vector<Array> inputs, const char* shows) {
  workload.inputs = [inputs = std::move(inputs)] { return inputs; };
  workload.shows = shows;
  return workload;
}

absl::Status Mismatch(const std::string& path, const Array& array, std::string_view expected) {
  return absl::InvalidArgumentError(
      absl::StrCat(path, " has shape ", ToString(array.shape), "; expected ", expected, "."));
}

absl::StatusOr<Array> ReadLabels(const UserFiles& files, const Dims& shape,
                                 const std::string& for_path) {
  if (files.labels.empty())
    return absl::InvalidArgumentError(absl::StrCat(for_path, " needs --labels= too."));
  KEEL_ASSIGN_OR_RETURN(Array labels, ReadNpy(files.labels, ReadAs::kIntegers));
  if (labels.shape != shape)
    return Mismatch(files.labels, labels,
                    absl::StrCat(ToString(shape), ", one label for each row of ", for_path));
  return labels;
}

absl::StatusOr<Workload> UserCrossEntropy(const UserFiles& files) {
  KEEL_ASSIGN_OR_RETURN(Array logits, ReadNpy(files.logits, ReadAs::kReals));
  if (logits.shape.empty() || logits.reals.empty())
    return Mismatch(files.logits, logits, "[C] or [N, C, ...], not empty");
  Dims rows = logits.shape;
  rows.erase(rows.begin() + (rows.size() > 1));
  KEEL_ASSIGN_OR_RETURN(Array labels, ReadLabels(files, rows, files.logits));
  return WithInputs(CrossEntropyWorkload(logits.dtype, logits.shape, 1, Pass::kBoth),
                    {logits, labels}, "mean loss");
}

absl::StatusOr<Workload> UserCorrelation(const UserFiles& files) {
  if (files.input1.empty() || files.input2.empty())
    return absl::InvalidArgumentError("correlation needs both --input1= and --input2=.");
  KEEL_ASSIGN_OR_RETURN(Array a, ReadNpy(files.input1, ReadAs::kReals));
  KEEL_ASSIGN_OR_RETURN(Array b, ReadNpy(files.input2, ReadAs::kReals));
  if (a.shape.size() != 4 || a.reals.empty())
    return Mismatch(files.input1, a, "[B, C, H, W], not empty");
  if (b.shape != a.shape)
    return Mismatch(files.input2, b, absl::StrCat(ToString(a.shape), ", as in ", files.input1));
  const std::vector<std::string> sizes = absl::StrSplit(
      files.patch.empty() ? "9" : files.patch, absl::ByAnyChar(",x() "), absl::SkipEmpty());
  CorrelationOptions options;
  if (sizes.empty() || sizes.size() > 2 ||
      !absl::SimpleAtoi(sizes.front(), &options.patch_size.height) ||
      !absl::SimpleAtoi(sizes.back(), &options.patch_size.width)) {
    return absl::InvalidArgumentError(
        absl::StrCat("--patch is '", files.patch,
                     "'; expected a size such as 9, or a height and width such as 1,33."));
  }
  KEEL_ASSIGN_OR_RETURN(const Dims volume, CorrelationShape(a.shape, options));
  KEEL_RETURN_IF_ERROR(CheckFits("the volume's", volume));
  const DType dtype = std::max(a.dtype, b.dtype);
  return WithInputs(CorrelationWorkload(absl::StrCat("patch", absl::StrJoin(sizes, "x")), dtype,
                                        a.shape, 1, options, 0, false),
                    {a, b}, "mean");
}

absl::Status AddUserPairs(const UserFiles& files, std::vector<Workload>& workloads) {
  KEEL_ASSIGN_OR_RETURN(Array x, ReadNpy(files.embeddings, ReadAs::kReals));
  if (x.shape.size() != 2 || x.reals.empty())
    return Mismatch(files.embeddings, x, "[N, D], not empty");
  KEEL_ASSIGN_OR_RETURN(Array labels, ReadLabels(files, {x.shape[0]}, files.embeddings));
  constexpr size_t kMostPairs = 1 << 26;
  Array rows{kI64}, cols{kI64};
  for (int64_t i = 0; i < x.shape[0]; ++i) {
    for (int64_t j = 0; j < x.shape[0]; ++j) {
      if (i == j || labels.integers[i] != labels.integers[j]) continue;
      rows.integers.push_back(i);
      cols.integers.push_back(j);
    }
    if (rows.integers.size() > kMostPairs)
      return absl::ResourceExhaustedError(absl::StrCat(files.labels, " gives over ", kMostPairs,
                                                       " same-label pairs. Use fewer rows."));
  }
  rows.shape = cols.shape = {std::ssize(rows.integers)};
  const Workload similarity{
      .name = NameOf("pair_gather/same_label_", x.shape, 1, "forward", x.dtype),
      .dtype = x.dtype,
      .outputs = {{rows.shape}},
      .run =
          [](Context& c, const Views& in, const Views& out) {
            return PairDistances(c, {in[0], in[0], {in[1], in[2]}}, out[0], {Metric::kDot});
          },
      .bytes = Count(x.shape) * SizeOf(x.dtype) + Count(rows.shape) * (16 + SizeOf(x.dtype)),
      .flops = 2 * Count({rows.shape[0], x.shape[1]})};
  if (!rows.integers.empty())
    workloads.push_back(WithInputs(similarity, {x, rows, cols}, "mean cosine similarity"));
  workloads.push_back(WithInputs(PairLossWorkload(x.dtype, x.shape[0], x.shape[1], false, false),
                                 {x, labels}, "contrastive loss"));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<Workload>> UserWorkloads(const UserFiles& files) {
  std::vector<Workload> workloads;
  if (!files.logits.empty()) {
    KEEL_ASSIGN_OR_RETURN(workloads.emplace_back(), UserCrossEntropy(files));
  }
  if (!files.input1.empty() || !files.input2.empty() || !files.patch.empty()) {
    KEEL_ASSIGN_OR_RETURN(workloads.emplace_back(), UserCorrelation(files));
  }
  if (!files.embeddings.empty()) KEEL_RETURN_IF_ERROR(AddUserPairs(files, workloads));
  if (!files.labels.empty() && files.logits.empty() && files.embeddings.empty()) {
    return absl::InvalidArgumentError("--labels needs --logits= or --embeddings= too.");
  }
  for (Workload& workload : workloads) workload.on_cpu = true;
  return workloads;
}

}  // namespace keel::benchmarks
