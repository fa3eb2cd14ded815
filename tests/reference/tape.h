// Reverse-mode differentiation in long double, so that a reference need only state its definition.
// The range of that type also spares it every guard against overflow.

#ifndef KEEL_TESTS_REFERENCE_TAPE_H_
#define KEEL_TESTS_REFERENCE_TAPE_H_

#include <cmath>
#include <cstddef>
#include <vector>

namespace keel::reference {

class Real {
 public:
  Real(long double constant = 0) : value(constant) {}  // NOLINT(google-explicit-constructor)

  // Forgets all earlier variables of this thread.
  static void StartTape() { tape.assign(1, {}); }
  static Real Variable(long double value) { return Record(value, {}, 0); }

  // Afterwards slope() is the derivative of this by any variable.
  void Backpropagate() const {
    for (Node& node : tape) node.slope = 0;
    tape[node_].slope = 1;
    for (size_t i = node_; i > 0; --i) {
      for (int k = 0; k < 2 && tape[i].slope != 0; ++k)
        tape[tape[i].parents[k]].slope += tape[i].slope * tape[i].partials[k];
    }
  }
  double slope() const { return static_cast<double>(tape[node_].slope); }

  friend Real operator+(Real a, Real b) { return Record(a.value + b.value, a, 1, b, 1); }
  friend Real operator-(Real a, Real b) { return Record(a.value - b.value, a, 1, b, -1); }
  friend Real operator*(Real a, Real b) {
    return Record(a.value * b.value, a, b.value, b, a.value);
  }
  friend Real operator/(Real a, Real b) {
    return Record(a.value / b.value, a, 1 / b.value, b, -a.value / b.value / b.value);
  }
  Real& operator+=(Real other) { return *this = *this + other; }
  friend Real Exp(Real a) { return Record(std::exp(a.value), a, std::exp(a.value)); }
  friend Real Log(Real a) { return Record(std::log(a.value), a, 1 / a.value); }
  friend Real Log1p(Real a) { return Record(std::log1p(a.value), a, 1 / (1 + a.value)); }
  friend Real Tanh(Real a) {
    return Record(std::tanh(a.value), a, 1 / std::pow(std::cosh(a.value), 2));
  }

  long double value;

 private:
  struct Node {
    size_t parents[2];
    long double partials[2], slope;
  };

  static Real Record(long double value, Real a, long double by_a, Real b = Real(0),
                     long double by_b = 0) {
    tape.push_back({{a.node_, b.node_}, {by_a, by_b}, 0});
    Real result(value);
    result.node_ = tape.size() - 1;
    return result;
  }

  static inline thread_local std::vector<Node> tape;
  size_t node_ = 0;  // Constants share the first.
};

}  // namespace keel::reference

#endif  // KEEL_TESTS_REFERENCE_TAPE_H_
