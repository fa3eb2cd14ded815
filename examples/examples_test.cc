#include "absl/strings/str_cat.h"
#include "examples/bad_label.h"
#include "gtest/gtest.h"
#include "tests/support/workbench.h"

namespace keel::testing {
namespace {

KEEL_DEVICE_SUITE(ExamplesTest);

TEST_P(ExamplesTest, TheBadLabelIsReportedAsTheManualShows) {
  EXPECT_EQ(
      example::StepWithBadLabels(device().ToString()).ToString(),
      absl::StrCat(
          "OUT_OF_RANGE: cross_entropy on ", device(),
          ": labels[25] = 1000 is outside [0, 1000). 3 of 32 labels are out of range. All equal "
          "the class "
          "count: the labels may start at 1, or the data may hold one class more than the model."));
}

}  // namespace
}  // namespace keel::testing
