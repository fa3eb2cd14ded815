#include "kernels/cross_entropy/cross_entropy.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "guards/status_macros.h"
#include "kernels/cross_entropy/labels.h"
#include "python/binding/context.h"
#include "python/binding/module.h"
#include "python/binding/options.h"

namespace keel::python {
namespace {

using namespace nb::literals;  // NOLINT(google-build-using-namespace)

// Arguments that every call gives come first, since those are passed faster by position.
void Loss(const Call& call, const SoftmaxTuple& settings, bool nll, Tensor logits, Tensor labels,
          Tensor soft_targets, Tensor weight, Tensor loss, Tensor log_sum_exp) {
  const CrossEntropyInputs in{KEEL_VIEW(logits), KEEL_VIEW(labels), KEEL_VIEW(soft_targets),
                              KEEL_VIEW(weight)};
  const CrossEntropyOutputs out{.loss = KEEL_VIEW(loss), .log_sum_exp = KEEL_VIEW(log_sum_exp)};
  const CrossEntropyOptions options = FromTuple(settings);
  call.Run([&](Context& c) {
    return nll ? NllLoss(c, in, out, {options.reduction, options.ignore_index})
               : CrossEntropy(c, in, out, options);
  });
}

void Gradient(const Call& call, const SoftmaxTuple& settings, bool nll, Tensor logits,
              Tensor labels, Tensor soft_targets, Tensor weight, Tensor grad_logits,
              Tensor grad_loss, Tensor loss, Tensor denominator, Tensor summaries,
              int64_t first_class, int64_t classes) {
  const CrossEntropyInputs in{KEEL_VIEW(logits), KEEL_VIEW(labels),    KEEL_VIEW(soft_targets),
                              KEEL_VIEW(weight), KEEL_VIEW(grad_loss), KEEL_VIEW(denominator)};
  const CrossEntropyOutputs out{KEEL_VIEW(loss), KEEL_VIEW(grad_logits)};
  const TensorView kept = KEEL_VIEW(summaries);
  const CrossEntropyOptions options = FromTuple(settings);
  call.Run([&](Context& c) {
    if (nll) return NllLoss(c, in, out, {options.reduction, options.ignore_index});
    return kept.present()
               ? CrossEntropyFromSummaries(c, in, {first_class, classes}, kept, out, options)
               : CrossEntropy(c, in, out, options);
  });
}

LabelReport Validate(const Call& call, Tensor labels, int64_t classes, int64_t ignore_index,
                     int64_t max_listed) {
  const TensorView view = KEEL_VIEW(labels);
  LabelReport report;
  call.Run([&](Context& c) -> absl::Status {
    KEEL_ASSIGN_OR_RETURN(report, ValidateLabels(c, view, classes, {ignore_index, max_listed}));
    return absl::OkStatus();
  });
  return report;
}

}  // namespace

void BindCrossEntropy(nb::module_& module) {
  module.def("cross_entropy", Loss, "call"_a, "options"_a, "nll"_a, "logits"_a, "labels"_a.none(),
             "soft_targets"_a.none(), "weight"_a.none(), "loss"_a, Optional("log_sum_exp"));
  module.def("cross_entropy_gradient", Gradient, "call"_a, "options"_a, "nll"_a, "logits"_a,
             "labels"_a.none(), "soft_targets"_a.none(), "weight"_a.none(), "grad_logits"_a,
             Optional("grad_loss"), Optional("loss"), Optional("denominator"),
             Optional("summaries"), "first_class"_a = 0, "classes"_a = 0);
  nb::class_<LabelReport>(module, "LabelReport")
      .def_ro("class_counts", &LabelReport::class_counts)
      .def_ro("ignored", &LabelReport::ignored)
      .def_ro("bad_count", &LabelReport::bad_count)
      .def_prop_ro("bad",
                   [](const LabelReport& report) {
                     std::vector<std::pair<int64_t, int64_t>> bad;
                     for (const auto& [position, value] : report.bad)
                       bad.emplace_back(position, value);
                     return bad;
                   })
      .def_prop_ro("message",
                   [](const LabelReport& report) { return std::string(report.status.message()); });
  module.def("validate_labels", Validate, "call"_a, "labels"_a, "classes"_a, "ignore_index"_a,
             "max_listed"_a);
}

}  // namespace keel::python
