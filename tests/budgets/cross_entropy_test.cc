#include "kernels/cross_entropy/cross_entropy.h"

#include <cstdio>

#include "gtest/gtest.h"
#include "tests/budgets/budget.h"

namespace keel::testing {
namespace {

using enum DType;

enum class Pass : uint8_t { kForward, kBoth, kInPlace };

// No kernel branches on a logit's value, so zeros give the counts of any data.
// Returns the instructions per element.
double Check(DType dtype, const Dims& shape, Pass pass, const char* kernel = "CrossEntropyRows",
             const CrossEntropyOptions& options = {}) {
  std::printf("%s%s\n", Name(dtype), ToString(shape).c_str());
  Workbench b(Device::Cuda(1));
  Dims row_shape = shape;
  row_shape.erase(row_shape.begin() + 1);
  const auto rows = static_cast<double>(Product(row_shape)),
             elements = static_cast<double>(Product(shape));
  const TensorView logits = b.Sparse(dtype, shape),
                   labels = b.PutIntegers(row_shape, Random(1).Below(Product(row_shape), shape[1]));
  const CrossEntropyOutputs out{b.Out(dtype, {}), pass == Pass::kForward ? TensorView()
                                                  : pass == Pass::kBoth  ? b.Sparse(dtype, shape)
                                                                         : logits};
  const sim::LaunchRecord launch = Profile(b, "Cross-entropy", kernel, 16, [&] {
                                     return CrossEntropy(b.ctx(), {logits, labels}, out, options);
                                   }).at(0);
  const sim::Counts& counts = launch.counts;

  // Every second read is charged, except the one sector a row that holds the label's logit.
  const double again = std::max(Whole(launch, counts.sectors_read_again) - rows, 0.0);
  const double least =
      (elements * SizeOf(dtype) * (pass == Pass::kForward ? 1 : 2) + rows * 8) / 32;
  const double sectors =
      (Whole(launch, counts.sectors_read + counts.sectors_written) + again) / least;
  const double vectors =
      static_cast<double>(counts.global_bytes_by_16) / static_cast<double>(counts.global_bytes);
  Report("sectors per minimum", sectors);
  Report("share of bytes in 16-byte accesses", vectors);
  EXPECT_LE(sectors, 1.05);
  EXPECT_GE(vectors, 0.95);
  const double instructions = Whole(launch, counts.warp_instructions) * 32 / elements,
               special = Whole(launch, counts.special_functions) / elements;
  Report("instructions per element", instructions);
  Report("special functions per element", special);
  if (dtype == kBF16 && pass == Pass::kForward) {
    EXPECT_LE(instructions, 10);
    EXPECT_LE(special, 1.2);
  }
  EXPECT_LE(b.ctx().peak_workspace_bytes(), 32 * rows + 4096);
  return instructions;
}

TEST(CrossEntropyBudget, LargeVocabularyForward) { Check(kBF16, {16384, 131072}, Pass::kForward); }
TEST(CrossEntropyBudget, OddVocabularyForward) { Check(kBF16, {16384, 50257}, Pass::kForward); }
TEST(CrossEntropyBudget, FewClassesForward) { Check(kBF16, {32768, 256}, Pass::kForward); }
TEST(CrossEntropyBudget, LossAndGradientInPlace) {
  const auto instructions = [](const CrossEntropyOptions& options) {
    return Check(kBF16, {8192, 128256}, Pass::kInPlace, "CrossEntropyRows", options);
  };
  EXPECT_LE(instructions({}), 20);
  EXPECT_LE(instructions({.label_smoothing = 0.1}), 24);
  EXPECT_LE(instructions({.softcap = 30}), 40);
}
TEST(CrossEntropyBudget, OddVocabularyWithGradient) { Check(kF32, {2048, 50257}, Pass::kBoth); }
TEST(CrossEntropyBudget, SegmentationMap) {
  Check(kF32, {8, 19, 256, 512}, Pass::kBoth, "CrossEntropyTiles");
}
TEST(CrossEntropyBudget, SegmentationMapWithManyClasses) {
  Check(kF32, {8, 171, 256, 256}, Pass::kBoth, "CrossEntropyTiles");
}
TEST(CrossEntropyBudget, PackedRows) {
  Check(kF32, {1 << 20, 30}, Pass::kBoth, "CrossEntropyTiles");
}

TEST(CrossEntropyBudget, FewRowsStillFillTheGpu) {
  Workbench b(Device::Cuda(1));
  const TensorView logits = b.Sparse(kBF16, {4, 1 << 20}), labels = b.PutIndices({0, 1, 2, 3});
  EXPECT_EQ(
      Profile(b, "Cross-entropy", "CrossEntropyRows", 8,
              [&] { return CrossEntropy(b.ctx(), {logits, labels}, {.grad_logits = logits}); })
          .size(),
      2);
}

}  // namespace
}  // namespace keel::testing
