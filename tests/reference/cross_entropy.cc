#include "tests/reference/cross_entropy.h"

#include <algorithm>
#include <cmath>

namespace keel::reference {

CrossEntropyResult CrossEntropy(const CrossEntropyCase& c) {
  const int64_t rows = c.outer * c.inner;
  const bool soft = c.labels.empty();
  const auto weight = [&](int64_t k) { return c.weight.empty() ? 1.0 : c.weight[k]; };
  const auto ignored = [&](int64_t row) { return !soft && c.labels[row] == c.ignore_index; };
  const auto bad = [&](int64_t row) {
    return !soft && !ignored(row) && (c.labels[row] < 0 || c.labels[row] >= c.classes);
  };

  CrossEntropyResult result{.gradient = std::vector<double>(c.logits.size())};
  for (int64_t row = 0; row < rows; ++row) {
    if (!ignored(row) && !bad(row)) result.denominator += soft ? 1 : weight(c.labels[row]);
  }
  double kept = 0;
  for (int64_t row = 0; row < rows; ++row) kept += !ignored(row) && !bad(row);
  const double z_loss = c.mean && kept > 0 ? c.z_loss * result.denominator / kept : c.z_loss;
  long double total = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const auto at = [&](int64_t k) {
      return (row / c.inner * c.classes + k) * c.inner + row % c.inner;
    };
    std::vector<double> x(c.classes), target(c.classes);
    for (int64_t k = 0; k < c.classes; ++k) {
      x[k] = c.softcap > 0 ? c.softcap * std::tanh(c.logits[at(k)] / c.softcap) : c.logits[at(k)];
      const double q = soft ? c.soft_targets[at(k)] : k == c.labels[row];
      target[k] =
          weight(k) * ((1 - c.smoothing) * q + c.smoothing / static_cast<double>(c.classes));
    }
    const double max = std::ranges::max(x);
    long double sum = 0, mass = 0;
    for (double value : x) sum += std::exp(value - max);
    const long double lse = c.nll ? 0 : max + std::log(sum);
    long double loss = z_loss * lse * lse;
    for (int64_t k = 0; k < c.classes; ++k) {
      if (target[k] != 0) loss -= target[k] * (x[k] - lse);
      mass += target[k];
    }
    result.log_sum_exp.push_back(static_cast<double>(lse));
    result.row_losses.push_back(ignored(row) ? 0 : bad(row) ? NAN : static_cast<double>(loss));
    total += result.row_losses.back();
    if (ignored(row) || bad(row)) continue;

    const double upstream = (c.upstream.empty() ? 1 : c.upstream[row % c.upstream.size()]) /
                            (c.mean ? result.denominator : 1);
    for (int64_t k = 0; k < c.classes; ++k) {
      const double softmax = c.nll ? 0 : std::exp(x[k] - max) / static_cast<double>(sum);
      const double cap = c.softcap > 0 ? 1 - std::pow(x[k] / c.softcap, 2) : 1;
      result.gradient[at(k)] =
          upstream * cap * (softmax * static_cast<double>(mass + 2 * z_loss * lse) - target[k]);
    }
  }
  result.loss = static_cast<double>(total) / (c.mean ? result.denominator : 1);
  return result;
}

}  // namespace keel::reference
