// Every pair loss by its definition, over lists of pairs or triplets.

#ifndef KEEL_TESTS_REFERENCE_PAIR_LOSSES_H_
#define KEEL_TESTS_REFERENCE_PAIR_LOSSES_H_

#include <cstdint>
#include <string_view>
#include <vector>

#include "tests/reference/pairs.h"

namespace keel::reference {

struct PairLossCase {
  // "contrastive", "triplet", "ntxent", "supcon", "multi_similarity", "circle", "info_nce" or
  // "siglip".
  std::string_view loss;
  // Margins; the scale, or one over the temperature, and the bias; or the loss's other options.
  std::vector<double> options;
  bool all_terms = false, swap = false, smooth = false;
  Pairs positives, negatives;  // Rows of the embeddings: anchors, and their partners.
  Triplets triplets;
};

struct PairLossResult {
  double loss = 0, by_scale = 0, by_bias = 0;
  double heaviest_row =
      0;  // The largest sum, for one row, of the loss's slopes by its pairs' values.
  double closest_to_hinge = 1;
};

// Also adds the gradient to `x`.
PairLossResult PairLoss(const PairLossCase& c, Embeddings& x);

}  // namespace keel::reference

#endif  // KEEL_TESTS_REFERENCE_PAIR_LOSSES_H_
