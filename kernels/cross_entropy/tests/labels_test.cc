#include "kernels/cross_entropy/labels.h"

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/workbench.h"

namespace keel::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;

KEEL_DEVICE_SUITE(ValidateLabelsTest);

TEST_P(ValidateLabelsTest, CountsClassesAndListsBadLabels) {
  const TensorView labels =
      bench->PutIntegers({2, 4}, {0, 2, 3, 2, -100, 3, 3, 2}, DType::kI32, Layout::kTransposed);
  const LabelReport report = Must(ValidateLabels(ctx(), labels, 3, {.max_listed = 2}));
  EXPECT_THAT(report.class_counts, ElementsAre(1, 0, 3));
  EXPECT_EQ(report.ignored, 1);
  EXPECT_EQ(report.bad_count, 3);
  EXPECT_THAT(report.bad, ElementsAre(FieldsAre(2, 3), FieldsAre(5, 3)));
  EXPECT_TRUE(
      Faults(report.status, {"labels[0, 2] = 3 is outside [0, 3). 3 of 8 labels", "start at 1"}));
  EXPECT_OK(Must(ValidateLabels(ctx(), labels, 4)).status);
  EXPECT_TRUE(Refuses(ValidateLabels(ctx(), labels, 0).status(), {"classes is 0"}));
}

TEST_P(ValidateLabelsTest, ReadsLargeSetsInPieces) {
  Integers labels((1 << 20) + 5, 1);
  labels.back() = 9;
  const LabelReport report = Must(ValidateLabels(ctx(), bench->PutIndices(labels, DType::kU8), 2));
  EXPECT_THAT(report.class_counts, ElementsAre(0, (1 << 20) + 4));
  EXPECT_THAT(report.bad, ElementsAre(FieldsAre((1 << 20) + 4, 9)));
}

}  // namespace
}  // namespace keel::testing
