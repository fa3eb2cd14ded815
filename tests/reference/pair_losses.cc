#include "tests/reference/pair_losses.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "tests/reference/tape.h"

namespace keel::reference {
namespace {

struct Mean {
  void Add(Real term) {
    sum += term;
    ++count;
  }
  Real Value() const { return count > 0 ? sum / count : 0; }

  Real sum;
  int64_t count = 0;
};

Real Softplus(Real x) { return Log1p(Exp(x)); }

class Evaluation {
 public:
  Evaluation(const PairLossCase& c, Embeddings& x) : c_(c), x_(x) {
    Real::StartTape();
    for (double option : c.options) options_.push_back(Real::Variable(option));
  }

  PairLossResult Run() {
    const Real loss = c_.loss == "contrastive" ? Contrastive()
                      : c_.loss == "triplet"   ? Triplet()
                                               : Softmax();
    loss.Backpropagate();
    std::map<int64_t, double> rows;
    for (const auto& [pair, value] : values_) {
      x_.Backpropagate(pair.first, pair.second, value.slope());
      for (const int64_t row : {pair.first, pair.second})
        result_.heaviest_row = std::max(result_.heaviest_row, rows[row] += std::abs(value.slope()));
    }
    result_.loss = static_cast<double>(loss.value);
    result_.by_scale = options_.front().slope();
    result_.by_bias = options_.back().slope();
    return result_;
  }

 private:
  Real Value(int64_t i, int64_t j) {
    const auto [place, fresh] = values_.try_emplace({i, j});
    if (fresh) place->second = Real::Variable(x_.Value(i, j));
    return place->second;
  }
  // For a dot product the differences change sign.
  Real Signed(Real difference) const { return x_.dot() ? 0 - difference : difference; }

  void NoteTie(Real difference) {
    result_.closest_to_hinge =
        std::min(result_.closest_to_hinge, static_cast<double>(std::abs(difference.value)));
  }
  void AddHinge(Mean& mean, Real excess) {
    if (c_.smooth) return mean.Add(Softplus(excess));
    if (excess.value != 0) NoteTie(excess);
    if (excess.value > 0 || c_.all_terms) mean.Add(excess.value > 0 ? excess : 0);
  }

  Real Contrastive() {
    Mean near, far;
    for (size_t k = 0; k < c_.positives[0].size(); ++k)
      AddHinge(near, Signed(Value(c_.positives[0][k], c_.positives[1][k]) - options_[0]));
    for (size_t k = 0; k < c_.negatives[0].size(); ++k)
      AddHinge(far, Signed(options_[1] - Value(c_.negatives[0][k], c_.negatives[1][k])));
    return near.Value() + far.Value();
  }

  Real Triplet() {
    Mean mean;
    const auto& [a, p, n] = c_.triplets;
    for (size_t k = 0; k < a.size(); ++k) {
      Real negative = Value(a[k], n[k]);
      if (c_.swap) {
        const Real gain = Signed(negative - Value(p[k], n[k]));
        if (a[k] != p[k]) NoteTie(gain);
        if (gain.value > 0) negative = Value(p[k], n[k]);
      }
      AddHinge(mean, Signed(Value(a[k], p[k]) - negative) + options_[0]);
    }
    return mean.Value();
  }

  Real Softmax() {
    std::map<int64_t, std::array<std::vector<int64_t>, 2>> partners;
    for (int side = 0; side < 2; ++side) {
      const Pairs& pairs = side == 0 ? c_.positives : c_.negatives;
      for (size_t k = 0; k < pairs[0].size(); ++k)
        partners[pairs[0][k]][side].push_back(pairs[1][k]);
    }
    Mean mean;
    for (const auto& [anchor, sides] : partners) AddAnchor(mean, anchor, sides[0], sides[1]);
    return mean.Value();
  }

  void AddAnchor(Mean& mean, int64_t anchor, const std::vector<int64_t>& listed_p,
                 const std::vector<int64_t>& listed_n) {
    const auto sum = [&](const auto& rows, auto term) {
      Real total;
      for (const int64_t j : rows) total += term(Value(anchor, j));
      return total;
    };
    const std::set<int64_t> p(listed_p.begin(), listed_p.end()),
        n(listed_n.begin(), listed_n.end());
    std::set<int64_t> both = p;
    both.insert(n.begin(), n.end());
    const Real first = options_.front(), last = options_.back();
    const auto scaled_exp = [&](Real s) { return Exp(first * s); };
    if (c_.loss == "ntxent") {
      const Real negatives = sum(listed_n, scaled_exp);
      for (const int64_t j : listed_p) mean.Add(Log1p(negatives / scaled_exp(Value(anchor, j))));
    } else if (c_.loss == "supcon" && !p.empty() && both.size() > 1) {
      mean.Add(Log(sum(both, scaled_exp)) - sum(p, [&](Real s) { return first * s; }) / p.size());
    } else if (c_.loss == "info_nce") {
      const Real all = sum(both, scaled_exp);
      for (const int64_t j : p) mean.Add(Log(all) - first * Value(anchor, j));
    } else if (c_.loss == "siglip") {
      mean.Add(sum(p, [&](Real s) { return Softplus(0 - first * s - last); }) +
               sum(n, [&](Real s) { return Softplus(first * s + last); }));
    } else if (c_.loss == "multi_similarity") {
      const Real beta = options_[1];
      mean.Add(Log1p(sum(p, [&](Real s) { return Exp(first * (last - s)); })) / first +
               Log1p(sum(n, [&](Real s) { return Exp(beta * (s - last)); })) / beta);
    } else if (c_.loss == "circle" && !p.empty() && !n.empty()) {
      const long double m = first.value, gamma = last.value;
      mean.Add(Log1p(
          sum(p,
              [&](Real s) {
                return Exp(-gamma * std::max(1 + m - s.value, 0.0L) * (s - (1 - m)));
              }) *
          sum(n, [&](Real s) { return Exp(gamma * std::max(s.value + m, 0.0L) * (s - m)); })));
    }
  }

  const PairLossCase& c_;
  Embeddings& x_;
  std::vector<Real> options_;
  std::map<std::pair<int64_t, int64_t>, Real> values_;
  PairLossResult result_;
};

}  // namespace

PairLossResult PairLoss(const PairLossCase& c, Embeddings& x) { return Evaluation(c, x).Run(); }

}  // namespace keel::reference
