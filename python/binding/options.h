// Options arrive as the named tuples of keel/_options.py, whose fields are in these orders.

#ifndef KEEL_PYTHON_BINDING_OPTIONS_H_
#define KEEL_PYTHON_BINDING_OPTIONS_H_

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include <string_view>
#include <tuple>

#include "kernels/cross_entropy/cross_entropy.h"
#include "kernels/pair_gather/metric.h"

namespace keel::python {

using SoftmaxTuple = std::tuple<std::string_view, int64_t, double, double, double>;

inline CrossEntropyOptions FromTuple(const SoftmaxTuple& options) {
  const auto& [reduction, ignore_index, label_smoothing, softcap, z_loss] = options;
  return {reduction == "mean"  ? Reduction::kMean
          : reduction == "sum" ? Reduction::kSum
                               : Reduction::kNone,
          ignore_index, label_smoothing, softcap, z_loss};
}

inline DistanceOptions Distance(std::string_view metric, bool normalize) {
  return {metric == "l2"    ? Metric::kL2
          : metric == "dot" ? Metric::kDot
                            : Metric::kSquaredL2,
          normalize};
}

}  // namespace keel::python

#endif  // KEEL_PYTHON_BINDING_OPTIONS_H_
