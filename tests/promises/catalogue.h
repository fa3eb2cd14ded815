// Calls of every operation, for the tests of what all of them promise.

#ifndef KEEL_TESTS_PROMISES_CATALOGUE_H_
#define KEEL_TESTS_PROMISES_CATALOGUE_H_

#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "tests/support/workbench.h"

namespace keel::testing {

struct Entry {
  std::string name;
  TensorView output;
  std::function<absl::Status(Context&)> run;
};

// One small call of each. The tensors live in `bench`. Odd layouts bring in the staging copies too.
std::vector<Entry> Catalogue(Workbench& bench, DType dtype);

// Those, and the options and sizes that it takes to launch every kernel.
std::vector<Entry> EveryKernel(Workbench& bench, DType dtype);

}  // namespace keel::testing

#endif  // KEEL_TESTS_PROMISES_CATALOGUE_H_
