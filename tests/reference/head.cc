#include "tests/reference/head.h"

#include <algorithm>
#include <cmath>

#include "tests/reference/tape.h"

namespace keel::reference {
namespace {

// Returns the gradient by the logits.
std::vector<double> LogProbs(const HeadCase& c, HeadResult& result) {
  const CrossEntropyCase& rows = c.loss;
  std::vector<double> gradient;
  for (int64_t i = 0; i < rows.outer; ++i) {
    Real::StartTape();
    std::vector<Real> logits, capped;
    Real sum, entropy, log_prob;
    for (int64_t k = 0; k < rows.classes; ++k) {
      logits.push_back(Real::Variable(rows.logits[i * rows.classes + k]));
      capped.push_back(rows.softcap > 0 ? rows.softcap * Tanh(logits.back() / rows.softcap)
                                        : logits.back());
      sum += Exp(capped.back());
    }
    if (rows.labels[i] != rows.ignore_index) {
      for (const Real z : capped) entropy += Exp(z) / sum * (Log(sum) - z);
      log_prob = capped[rows.labels[i]] - Log(sum);
    }
    (rows.upstream[i] * log_prob + c.entropy_upstream[i] * entropy).Backpropagate();
    result.row_values.push_back(static_cast<double>(log_prob.value));
    result.entropy.push_back(static_cast<double>(entropy.value));
    for (const Real z : logits) gradient.push_back(z.slope());
  }
  return gradient;
}

}  // namespace

HeadResult Head(HeadCase c) {
  HeadResult result;
  const int64_t rows = c.loss.outer, classes = c.loss.classes, width = c.width;
  for (int64_t i = 0; i < rows * classes; ++i) {
    long double sum = c.linear_bias.empty() ? 0 : c.linear_bias[i % classes], size = std::abs(sum);
    for (int64_t k = 0; k < width; ++k) {
      const double term =
          c.input[i / classes * width + k] * c.linear_weight[i % classes * width + k];
      sum += term;
      size += std::abs(term);
    }
    c.loss.logits.push_back(static_cast<double>(c.logit_scale * sum));
    result.logit_size =
        std::max(result.logit_size, static_cast<double>(std::abs(c.logit_scale) * size));
  }
  std::vector<double> gradient;
  double share = 1;
  if (c.entropy_upstream.empty()) {
    c.loss.mean &= c.divisor == 0;
    const CrossEntropyResult loss = CrossEntropy(c.loss);
    const double divisor = c.divisor == 0 ? 1 : c.divisor;
    result.loss = loss.loss / divisor;
    result.row_values = loss.row_losses;
    for (const double slope : loss.gradient) gradient.push_back(slope / divisor);
    share = 1 / (c.loss.mean && loss.denominator > 0 ? loss.denominator : divisor);
  } else {
    gradient = LogProbs(c, result);
  }
  std::vector<long double> by_input(rows * width), by_weight(classes * width), by_bias(classes);
  for (int64_t i = 0; i < rows * classes; ++i) {
    const double slope = c.logit_scale * gradient[i];
    by_bias[i % classes] += slope;
    for (int64_t k = 0; k < width; ++k) {
      by_input[i / classes * width + k] += slope * c.linear_weight[i % classes * width + k];
      by_weight[i % classes * width + k] += slope * c.input[i / classes * width + k];
    }
  }
  result.grad_input.assign(by_input.begin(), by_input.end());
  result.grad_weight.assign(by_weight.begin(), by_weight.end());
  result.grad_bias.assign(by_bias.begin(), by_bias.end());

  // A row's slopes are a softmax less a target, so their magnitudes add up to at most twice its
  // upstream.
  double largest = 1, upstream = 0;
  for (const auto* values : {&c.input, &c.linear_weight}) {
    for (const double value : *values) largest = std::max(largest, std::abs(value));
  }
  for (const auto* values : {&c.loss.upstream, &c.entropy_upstream}) {
    for (const double value : *values) upstream = std::max(upstream, std::abs(value));
  }
  std::vector<double> columns(classes);
  for (int64_t i = 0; i < rows * classes; ++i) columns[i % classes] += std::abs(gradient[i]);
  result.gradient_size =
      std::abs(c.logit_scale) * largest * (2 * upstream * share + std::ranges::max(columns));
  return result;
}

}  // namespace keel::reference
