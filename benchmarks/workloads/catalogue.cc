#include "benchmarks/workloads/catalogue.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "benchmarks/harness/npy.h"
#include "guards/status_macros.h"
#include "kernels/correlation/correlation.h"
#include "kernels/cross_entropy/cross_entropy.h"
#include "kernels/pair_gather/pair_distances.h"
#include "kernels/pair_gather/pair_losses.h"

namespace keel::benchmarks {
namespace {

using enum DType;

double Count(const Dims& shape) { return static_cast<double>(DenseBytes(kU8, shape)); }

std::string NameOf(std::string_view what, Dims shape, int64_t copies, std::string_view pass,
                   DType dtype) {
  shape[0] *= copies;
  return absl::StrCat(what, absl::StrJoin(shape, "x"), "/", pass, "/", Name(dtype));
}

TensorView Second(const Views& out) { return out.size() > 1 ? out[1] : TensorView(); }

// The terms along one axis that are in bounds.
double InBounds(int64_t size, int64_t patch, int64_t first, int64_t step) {
  int64_t terms = 0;
  for (int64_t i = 0; i < patch; ++i)
    terms += std::max<int64_t>(size - std::abs((first + i) * step), 0);
  return static_cast<double>(terms);
}

// Stereo if `groups` is set, and then the patch's width is the disparities.
Workload CorrelationWorkload(std::string_view net, DType dtype, const Dims& shape, int64_t copies,
                             const CorrelationOptions& options, int64_t groups, bool backward) {
  const auto [height, width] = options.patch_size;
  const StereoOptions stereo{width, groups};
  const Dims volume = {shape[0], groups > 0 ? groups : height, width, shape[2], shape[3]};
  const double terms =
      Count({shape[0], shape[1]}) *
      InBounds(shape[2], height, (1 - height) / 2, options.dilation_patch.height) *
      InBounds(shape[3], width, groups > 0 ? 0 : (1 - width) / 2, options.dilation_patch.width);
  const double passes = backward ? 2 : 1, times = static_cast<double>(copies);
  return {.name = NameOf(absl::StrCat("correlation/", net, "_"), shape, copies,
                         backward ? "backward" : "forward", dtype),
          .dtype = dtype,
          .copies = copies,
          .inputs =
              [=] {
                std::vector inputs = {RandomNormal(dtype, shape, 1), RandomNormal(dtype, shape, 2)};
                if (backward) inputs.push_back(RandomNormal(dtype, volume, 3));
                return inputs;
              },
          .outputs = backward ? std::vector<Workload::Output>{{shape}, {shape}}
                              : std::vector<Workload::Output>{{volume}},
          .run =
              [=](Context& c, const Views& in, const Views& out) {
                if (!backward)
                  return groups > 0 ? StereoCorrelation(c, {in[0], in[1]}, out[0], stereo)
                                    : Correlation(c, {in[0], in[1]}, out[0], options);
                return groups > 0 ? StereoCorrelationBackward(c, {in[0], in[1]}, in[2],
                                                              {out[0], out[1]}, stereo)
                                  : CorrelationBackward(c, {in[0], in[1]}, in[2], {out[0], out[1]},
                                                        options);
              },
          .bytes = times * (2 * passes * Count(shape) + Count(volume)) * SizeOf(dtype),
          .flops = times * 2 * passes * terms};
}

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

Workload CrossEntropyWorkload(DType dtype, const Dims& shape, int64_t copies, Pass pass) {
  constexpr const char* kNames[] = {"forward", "backward", "both"};
  const bool gradient = pass != Pass::kForward;
  Dims rows = shape;
  const int64_t classes = shape[shape.size() > 1];
  rows.erase(rows.begin() + (shape.size() > 1));
  Workload workload{
      .name = NameOf("cross_entropy/", shape, copies, kNames[static_cast<int>(pass)], dtype),
      .dtype = dtype,
      .copies = copies,
      .inputs =
          [=] { return std::vector{RandomNormal(dtype, shape, 1), RandomBelow(classes, rows, 2)}; },
      .run =
          [=](Context& c, const Views& in, const Views& out) {
            return CrossEntropy(c, {in[0], in[1]},
                                {pass == Pass::kBackward ? TensorView() : out[0],
                                 gradient ? out.back() : TensorView()});
          },
      .bytes = static_cast<double>(copies) *
               (Count(shape) * SizeOf(dtype) * (gradient ? 2 : 1) + Count(rows) * 8)};
  if (pass != Pass::kBackward) workload.outputs.push_back({});
  // Nearly all of the gradient is far smaller than its largest value, and must be checked too.
  const double share = 1 / static_cast<double>(copies);
  if (gradient) workload.outputs.push_back({shape, share, 1e-6 * share / Count(rows)});
  workload.on_cpu = workload.bytes < 1e9;
  return workload;
}

Workload PairLossWorkload(DType dtype, int64_t rows, int64_t width, bool triplet, bool gradient) {
  const Dims shape = {rows, width};
  Workload workload{.name = NameOf(triplet ? "pair_gather/triplet_" : "pair_gather/contrastive_",
                                   shape, 1, gradient ? "both" : "forward", dtype),
                    .dtype = dtype,
                    .inputs =
                        [=] {
                          Array labels{kI64, {rows}};
                          for (int64_t i = 0; i < rows; ++i)
                            labels.integers.push_back(i % (rows / 8));
                          return std::vector{RandomNormal(dtype, shape, 1), labels};
                        },
                    .outputs = {{}},
                    .run =
                        [=](Context& c, const Views& in, const Views& out) {
                          return triplet
                                     ? TripletMarginLoss(c, {in[0], in[1]}, {out[0], Second(out)})
                                     : ContrastiveLoss(c, {in[0], in[1]}, {out[0], Second(out)});
                        },
                    .bytes = Count(shape) * SizeOf(dtype) * (gradient ? 2 : 1),
                    // Half the symmetric matrix of distances. How much of the gradient's product is
                    // needed depends on the data.
                    .flops = Count({rows, rows, width})};
  if (gradient) workload.outputs.push_back({shape});
  return workload;
}

Workload GatherWorkload(DType dtype, int64_t side, int64_t pairs, bool backward) {
  const Dims matrix = {side, side}, list = {pairs};
  return {.name = NameOf(absl::StrCat("pair_gather/", pairs, "_of_"), matrix, 1,
                         backward ? "backward" : "forward", dtype),
          .dtype = dtype,
          .inputs =
              [=] {
                return std::vector{RandomNormal(dtype, backward ? list : matrix, 1),
                                   RandomBelow(side, list, 2), RandomBelow(side, list, 3)};
              },
          .outputs = {{backward ? matrix : list}},
          .run =
              [=](Context& c, const Views& in, const Views& out) {
                return backward ? GatherPairsBackward(c, {in[1], in[2]}, in[0], out[0])
                                : GatherPairs(c, in[0], {in[1], in[2]}, out[0]);
              },
          .bytes =
              Count(list) * (16 + SizeOf(dtype)) + Count(backward ? matrix : list) * SizeOf(dtype)};
}

bool IsHeadline(const Workload& workload) {
  constexpr std::string_view kHeadlines[] = {"correlation/flownet_4x256x48x64/backward/bf16",
                                             "correlation/flownet_4x256x48x64/backward/f32",
                                             "correlation/flownet_4x256x48x64/forward/bf16",
                                             "correlation/flownet_4x256x48x64/forward/f32",
                                             "correlation/pwc_1x32x112x256/forward/f32",
                                             "correlation/pwc_1x96x28x64/forward/f32",
                                             "cross_entropy/16384x131072/forward/bf16",
                                             "cross_entropy/16384x50257/forward/bf16",
                                             "cross_entropy/32768x256/forward/bf16",
                                             "cross_entropy/8192x128256/both/bf16",
                                             "cross_entropy/8x19x256x512/both/f32",
                                             "pair_gather/contrastive_4096x128/both/bf16",
                                             "pair_gather/contrastive_4096x128/both/f32"};
  return std::ranges::count(kHeadlines, workload.name) > 0;
}

std::vector<Workload> StandardWorkloads(bool quick) {
  const CorrelationOptions flownet{.patch_size = 21, .dilation_patch = 2, .scale = 1.0 / 256},
      pwc{.patch_size = 9}, stereo{.patch_size = {1, 48}};
  std::vector<Workload> all;
  for (const bool second : {false, true}) {
    const Pass pass = second ? Pass::kBoth : Pass::kForward;
    if (quick) {
      for (const DType dtype : {kF32, kBF16}) {
        all.push_back(CrossEntropyWorkload(dtype, {32, 2003}, 4, pass));
        all.push_back(CorrelationWorkload("pwc", dtype, {1, 32, 14, 32}, 2, pwc, 0, second));
        all.push_back(PairLossWorkload(dtype, 256, 32, second, true));
      }
      all.push_back(GatherWorkload(kF32, 256, 1 << 14, second));
      continue;
    }
    for (const DType dtype : {kF32, kBF16, kF16}) {
      all.push_back(CrossEntropyWorkload(dtype, {32, 50257}, 64, pass));
      all.push_back(CrossEntropyWorkload(dtype, {512, 256}, 64, pass));
      all.push_back(CrossEntropyWorkload(dtype, {1, 19, 256, 512}, 8, pass));
      all.push_back(CrossEntropyWorkload(dtype, {4, 1 << 20}, 1, pass));
      if (dtype != kF32)
        all.push_back(second ? CrossEntropyWorkload(dtype, {16, 128256}, 512, pass)
                             : CrossEntropyWorkload(dtype, {16, 131072}, 1024, pass));
      if (dtype != kF32 && !second)
        all.push_back(CrossEntropyWorkload(dtype, {32, 50257}, 512, pass));
      if (second) all.push_back(CrossEntropyWorkload(dtype, {32, 50257}, 64, Pass::kBackward));
      all.push_back(CorrelationWorkload("flownet", dtype, {1, 256, 48, 64}, 4, flownet, 0, second));
      for (const Dims& level : {Dims{1, 32, 112, 256}, Dims{1, 64, 56, 128}, Dims{1, 96, 28, 64},
                                Dims{1, 128, 14, 32}, Dims{1, 196, 7, 16}}) {
        all.push_back(CorrelationWorkload("pwc", dtype, level, 1, pwc, 0, second));
      }
      all.push_back(CorrelationWorkload("stereo", dtype, {1, 320, 64, 128}, 1, stereo, 40, second));
      all.push_back(GatherWorkload(dtype, 4096, 1 << 22, second));
      all.push_back(PairLossWorkload(dtype, 4096, 128, false, second));
      all.push_back(PairLossWorkload(dtype, 1024, 128, true, second));
    }
  }
  // A run that is cut short then has the figures that matter most.
  std::ranges::sort(all, {}, [](const Workload& w) { return std::pair(!IsHeadline(w), w.name); });
  return all;
}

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
