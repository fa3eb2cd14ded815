#include "kernels/correlation/correlation.h"

#include <cmath>
#include <optional>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/reference/correlation.h"
#include "tests/support/workbench.h"

namespace keel::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using enum DType;

KEEL_DEVICE_SUITE(CorrelationTest);

struct Trial {
  Dims shape;
  CorrelationOptions options;
  std::optional<StereoOptions> stereo;
  DType dtype = kF32;
  bool any_layout = false;
  bool non_finite = false;
};

// Both directions on random values, against the reference.
void Check(Device device, uint64_t seed, const Trial& trial) {
  const auto& [shape, o, stereo, dtype, any_layout, non_finite] = trial;
  SCOPED_TRACE(absl::StrCat("seed ", seed, " ", Name(dtype), ToString(shape)));
  Workbench b(device);
  Random random(seed);
  const auto layout = [&, any = any_layout] {
    return any && random.Coin() ? random.Pick(kLayouts) : Layout::kDense;
  };
  const auto pair = [](HeightWidth value) {
    return reference::CorrelationCase::Pair{value.height, value.width};
  };
  const Dims volume =
      stereo ? Dims{shape[0], stereo->groups, stereo->max_disparity, shape[2], shape[3]}
             : Must(CorrelationShape(shape, o));
  reference::CorrelationCase c{shape[0],
                               shape[1],
                               {shape[2], shape[3]},
                               random.Normal(Product(shape), dtype),
                               random.Normal(Product(shape), dtype),
                               random.Normal(Product(volume), dtype),
                               pair(o.kernel_size),
                               pair(o.patch_size),
                               pair(o.stride),
                               pair(o.padding),
                               pair(o.dilation),
                               pair(o.dilation_patch),
                               o.scale};
  if (non_finite) {
    // With a larger kernel, upstream gradients are added before they meet an input, so that an
    // infinity can stay one where the terms would cancel to NaN.
    const double poison =
        o.kernel_size.height * o.kernel_size.width == 1 && random.Coin() ? INFINITY : NAN;
    for (Values* values : {&c.input1, &c.input2, &c.upstream})
      (*values)[random.Between(0, std::ssize(*values) - 1)] = poison;
  }
  const reference::CorrelationResult want =
      stereo ? reference::Stereo(c, stereo->max_disparity, stereo->groups)
             : reference::Correlation(c);

  const CorrelationInputs in{b.Put(dtype, shape, c.input1, layout()),
                             b.Put(dtype, shape, c.input2, layout())};
  const TensorView output = b.Out(dtype, volume, layout()),
                   upstream = b.Put(dtype, volume, c.upstream, layout());
  ASSERT_OK(stereo ? StereoCorrelation(b.ctx(), in, output, *stereo)
                   : Correlation(b.ctx(), in, output, o));
  // The size of a sum of that many products of unit normals, with room for the largest of them.
  const auto size = [&, &o = o, &stereo = stereo](int64_t terms) {
    return 4 * std::sqrt(terms * o.kernel_size.height * o.kernel_size.width) *
           (stereo ? 1.0 * stereo->groups / c.channels : o.scale);
  };
  EXPECT_TRUE(
      Close(b.Get(output), want.output, dtype, size(shape[1] / (stereo ? stereo->groups : 1))));

  const int64_t skipped = any_layout ? random.Between(0, 3) : 0;
  const CorrelationGradients grads{skipped == 1 ? TensorView() : b.Out(dtype, shape, layout()),
                                   skipped == 2 ? TensorView() : b.Out(dtype, shape, layout())};
  ASSERT_OK(stereo ? StereoCorrelationBackward(b.ctx(), in, upstream, grads, *stereo)
                   : CorrelationBackward(b.ctx(), in, upstream, grads, o));
  const double grad_size = size(stereo ? volume[2] : volume[1] * volume[2]);
  EXPECT_TRUE(skipped == 1 ? ::testing::AssertionSuccess()
                           : Close(b.Get(grads.grad_input1), want.grad1, dtype, grad_size));
  EXPECT_TRUE(skipped == 2 ? ::testing::AssertionSuccess()
                           : Close(b.Get(grads.grad_input2), want.grad2, dtype, grad_size));
}

Values Volume(Workbench& b, const TensorView& input1, const TensorView& input2,
              const CorrelationOptions& options = {}) {
  const TensorView output = b.Out(input1.dtype, Must(CorrelationShape(input1.shape, options)));
  EXPECT_OK(Correlation(b.ctx(), {input1, input2}, output, options));
  return b.Get(output);
}

Values OfConstant(Workbench& b, DType dtype, const Dims& shape, double value,
                  const CorrelationOptions& options = {}) {
  const TensorView input = b.Put(dtype, shape, Values(Product(shape), value));
  return Volume(b, input, input, options);
}

TEST_P(CorrelationTest, RandomParametersMatchTheReference) {
  for (int seed = 0; seed < Rounds(800, 200) && !HasFailure(); ++seed) {
    Random random(seed);
    const auto pair = [&](int64_t low, int64_t high) {
      return random.Coin() ? HeightWidth(low)
                           : HeightWidth(random.Between(low, high), random.Between(low, high));
    };
    Trial trial{.shape = {random.Between(1, 2), random.Between(1, random.Pick({4, 20, 70})),
                          random.Between(1, 7),
                          random.Coin() ? 8 * random.Between(1, 5) : random.Between(1, 40)},
                .options = {.patch_size = {random.Between(1, 5),
                                           random.Between(1, random.Pick({9, 9, 25, 70}))},
                            .dilation_patch = pair(1, 3),
                            .scale = random.Coin() ? 1 : 0.3},
                .dtype = random.Pick(kFloats),
                .any_layout = true,
                .non_finite = seed % 4 == 0};
    if (random.Coin()) {
      CorrelationOptions& o = trial.options;
      o = {pair(1, 3), o.patch_size, pair(1, 3), pair(0, 3), pair(1, 2), o.dilation_patch, o.scale};
      if (!CorrelationShape(trial.shape, o).ok()) o.padding = 2;
    }
    Check(device(), seed, trial);
  }
}

TEST_P(CorrelationTest, RandomStereoMatchesTheReference) {
  for (int seed = 0; seed < Rounds(200, 60) && !HasFailure(); ++seed) {
    Random random(seed);
    const int64_t groups = random.Between(1, 3);
    Check(device(), seed,
          {.shape = {random.Between(1, 2), groups * random.Between(1, 20), random.Between(1, 4),
                     random.Between(1, 20) * random.Pick({1, 8})},
           .stereo = StereoOptions{random.Between(1, random.Pick({8, 48, 120})), groups},
           .dtype = random.Pick(kFloats),
           .any_layout = true,
           .non_finite = seed % 4 == 0});
  }
}

TEST_P(CorrelationTest, TunedShapesMatchTheReference) {
  for (const DType dtype : {kF32, kBF16}) {
    // Each is large enough to get the full block shape of its network.
    Check(device(), 1,
          {{1, 40, 24, 64}, {.patch_size = 21, .dilation_patch = 2, .scale = 1.0 / 40}, {}, dtype});
    Check(device(), 2, {{3, 130, 24, 64}, {.patch_size = {2, 21}, .dilation_patch = 2}, {}, dtype});
    Check(device(), 3, {{1, 32, 90, 128}, {.patch_size = 9, .scale = 1.0 / 32}, {}, dtype});
    for (const Dims& level : {Dims{1, 96, 28, 64}, Dims{1, 128, 14, 32}, Dims{1, 196, 7, 16}})
      Check(device(), 4, {level, {.patch_size = 9}, {}, dtype});
    Check(device(), 5, {{1, 320, 4, 128}, {}, StereoOptions{48, 40}, dtype});
  }
}

// Small images take other tiles, so these are many images of odd sizes.
TEST_P(CorrelationTest, RandomLargeBatchesMatchTheReference) {
  for (int seed = 0; seed < Rounds(12, 3) && !HasFailure(); ++seed) {
    Random random(seed);
    const int64_t width = random.Coin() ? 4 * random.Between(8, 11) : random.Between(30, 45);
    Check(device(), seed,
          {.shape = {70, random.Between(1, 5), random.Between(9, 11), width},
           .options = {.patch_size = {random.Between(5, 6), random.Between(2, 14)},
                       .dilation_patch = {random.Between(1, 2), random.Pick({1, 1, 3})}},
           .any_layout = true,
           .non_finite = seed % 2 == 0});
  }
}

TEST_P(CorrelationTest, WorkedCases) {
  const TensorView a = bench->Put(kF32, {1, 1, 1, 3}, {1, 2, 3}),
                   b = bench->Put(kF32, {1, 1, 1, 3}, {10, 20, 30});
  EXPECT_THAT(Volume(*bench, a, b, {.patch_size = {1, 3}}),
              ElementsAre(0, 20, 60, 10, 40, 90, 20, 60, 0));
  const TensorView stereo = bench->Out(kF32, {1, 1, 5, 1, 3});
  ASSERT_OK(StereoCorrelation(ctx(), {a, b}, stereo, {.max_disparity = 5}));
  EXPECT_THAT(bench->Get(stereo), ElementsAre(10, 40, 90, 0, 20, 60, 0, 0, 30, 0, 0, 0, 0, 0, 0));

  EXPECT_THAT(OfConstant(*bench, kF32, {1, 512, 12, 27}, 1), Each(512));
  EXPECT_THAT(OfConstant(*bench, kF32, {1, 1, 3, 3}, 1, {.kernel_size = 3}), ElementsAre(9));
  EXPECT_THAT(OfConstant(*bench, kF16, {1, 256, 2, 3}, 20, {.scale = 1.0 / 256}), Each(400));
  EXPECT_THAT(OfConstant(*bench, kF16, {1, 4096, 1, 2}, 1), Each(4096));
  const Values patches = OfConstant(*bench, kF32, {1, 32, 11, 11}, 1, {.patch_size = 3});
  for (int i = 0; i < 9 * 121; ++i) {
    const int y = i / 11 % 11 + i / 363 - 1, x = i % 11 + i / 121 % 3 - 1;
    ASSERT_EQ(patches[i], y >= 0 && y < 11 && x >= 0 && x < 11 ? 32 : 0) << i;
  }
  const TensorView sliced = bench->Put(kF32, {1, 2, 3, 6}, Values(36, 1)).Slice(3, 0, 6, 2);
  EXPECT_THAT(Volume(*bench, sliced, sliced), ::testing::AllOf(Each(2), ::testing::SizeIs(9)));
}

// Positive terms, so that a truncating sum's bias would add up.
TEST_P(CorrelationTest, LongSumsKeepF32Accuracy) {
  Random random(1);
  const Dims shape = {1, 2048, 1, 16};
  const reference::CorrelationCase c{1,
                                     2048,
                                     {1, 16},
                                     random.Uniform(Product(shape), kF32, 1, 2),
                                     random.Uniform(Product(shape), kF32, 1, 2)};
  EXPECT_TRUE(
      Close(Volume(*bench, bench->Put(kF32, shape, c.input1), bench->Put(kF32, shape, c.input2)),
            reference::Correlation(c).output, kF32));
}

TEST_P(CorrelationTest, EmptyTensors) {
  EXPECT_THAT(OfConstant(*bench, kF32, {0, 3, 4, 4}, 1, {.patch_size = 3}), ::testing::IsEmpty());
  EXPECT_THAT(OfConstant(*bench, kF32, {1, 3, 0, 4}, 1, {.patch_size = 3}), ::testing::IsEmpty());
  EXPECT_THAT(OfConstant(*bench, kF32, {1, 0, 1, 2}, 1), ElementsAre(0, 0));
}

TEST_P(CorrelationTest, OffsetsOverTwoToThe31) {
  const TensorView far = bench->Sparse(kF16, {32769, 65536});
  bench->Write(far.Slice(0, 0, 1).Slice(1, 0, 2), {1, 2});
  bench->Write(far.Slice(0, 32768, 32769).Slice(1, 0, 2), {3, 4});
  const TensorView input(far.data, kF16, {1, 2, 1, 2}, {0, int64_t{1} << 31, 0, 1}, device());
  EXPECT_THAT(Volume(*bench, input, input), ElementsAre(10, 20));
}

TEST_P(CorrelationTest, WrongArgumentsAreNamedAndNothingIsWritten) {
  const TensorView x = bench->Put(kF32, {1, 2, 3, 3}, Values(18)),
                   out = bench->Out(kF32, {1, 1, 1, 3, 3});
  const TensorView bytes = bench->Put(kU8, x.shape, Values(18));
  EXPECT_TRUE(Refuses(Correlation(ctx(), {bytes, bytes}, out), {"input1 has dtype uint8"}));
  EXPECT_TRUE(Refuses(Correlation(ctx(), {x, x.Slice(3, 0, 2)}, out),
                      {"input2 has shape [1, 2, 3, 2]; expected [1, 2, 3, 3]"}));
  EXPECT_TRUE(Refuses(Correlation(ctx(), {x, x}, out, {.patch_size = 3}),
                      {"output has shape", "expected [1, 3, 3, 3, 3]"}));
  EXPECT_TRUE(
      Refuses(Correlation(ctx(), {x, x}, out, {.stride = {1, 0}}), {"stride is 0 in width"}));
  EXPECT_TRUE(
      Refuses(Correlation(ctx(), {x, x}, out, {.kernel_size = 4}), {"span 4 pixels in height"}));
  EXPECT_TRUE(
      Refuses(CorrelationBackward(ctx(), {x, x}, out, {x}), {"grad_input1 overlaps input1"}));
  EXPECT_TRUE(
      Refuses(StereoCorrelation(ctx(), {x, x}, out, {1, 3}), {"groups is 3", "2 channels"}));
  EXPECT_TRUE(Refuses(StereoCorrelation(ctx(), {x, x}, out, {0, 1}), {"max_disparity is 0"}));
  EXPECT_TRUE(Refuses(Correlation(ctx(), {x, x}, out, {.scale = 1e39}), {"scale is 1e+39"}));
  EXPECT_TRUE(bench->Untouched(out));
}

TEST_P(CorrelationTest, ANarrowImageNeedsLittleWorkspace) {
  const Dims shape = {Simulated() ? 1 : 4, 64, Simulated() ? 256 : 4096, 1};
  const TensorView x = bench->Sparse(DType::kF32, shape);
  ASSERT_OK(Correlation(ctx(), {x, x}, bench->Sparse(DType::kF32, {shape[0], 3, 3, shape[2], 1}),
                        {.patch_size = 3}));
  EXPECT_LE(ctx().peak_workspace_bytes(),
            3 * DenseBytes(DType::kF32, shape) + (1 << 20) * ctx().threads());
}

}  // namespace
}  // namespace keel::testing
