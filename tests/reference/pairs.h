// Pair lists, distances and losses in plain f64, by listing every term.

#ifndef KEEL_TESTS_REFERENCE_PAIRS_H_
#define KEEL_TESTS_REFERENCE_PAIRS_H_

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

namespace keel::reference {

using Pairs = std::array<std::vector<int64_t>, 2>;
using Triplets = std::array<std::vector<int64_t>, 3>;

Pairs PairsOf(const std::vector<int64_t>& labels, bool same);
Triplets TripletsOf(const std::vector<int64_t>& labels);

// Rows of `width` values, compared by "l2", "squared_l2" or "dot". It collects a gradient.
class Embeddings {
 public:
  Embeddings(const std::vector<double>& values, int64_t width, std::string_view metric,
             bool normalize);

  bool dot() const { return dot_; }
  double Value(int64_t i, int64_t j) const;
  // Adds `upstream` times the gradient of Value(i, j).
  void Backpropagate(int64_t i, int64_t j, double upstream);
  std::vector<double> Gradient() const;

  // Each returns the loss and adds its gradient.
  double Contrastive(const Pairs& same, const Pairs& other, double pos_margin, double neg_margin);
  double Triplet(const Triplets& triplets, double margin);

  Triplets Hardest(const std::vector<int64_t>& labels) const;

  // How close any term so far came to the hinge, where rounding decides whether it counts.
  double closest_to_hinge() const { return closest_; }

 private:
  using List = const std::vector<int64_t>*;

  // The mean of the positive d(anchor, pulled) - d(anchor, pushed) + offset. Either list may be
  // null.
  double MeanOfPositive(const std::vector<int64_t>& anchors, List pulled, List pushed,
                        double offset);

  int64_t width_;
  bool dot_, root_, normalize_;
  std::vector<double> unit_, norms_;
  std::vector<long double> gradient_;  // It sums thousands of terms, and must beat an f64 kernel.
  double closest_ = 1;
};

}  // namespace keel::reference

#endif  // KEEL_TESTS_REFERENCE_PAIRS_H_
