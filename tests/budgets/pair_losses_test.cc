#include "kernels/pair_gather/pair_losses.h"

#include "absl/strings/match.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/pair_gather/pair_gather.h"
#include "tests/budgets/budget.h"

namespace keel::testing {
namespace {

using ::testing::Ge;
using enum DType;

absl::Status Loss(Workbench& b, bool contrastive, DType dtype, int64_t rows,
                  Mining mining = Mining::kAll) {
  const PairLossInputs in{b.Sparse(dtype, {rows, 128}), b.Sparse(kI64, {rows})};
  const PairLossOutputs out{b.Sparse(dtype, {}), b.Sparse(dtype, {rows, 128})};
  return contrastive ? ContrastiveLoss(b.ctx(), in, out)
                     : TripletMarginLoss(b.ctx(), in, out, {.mining = mining});
}

TEST(PairLossBudget, ProductsUseTensorCoresAndFillTheGpu) {
  for (const DType dtype : {kF32, kBF16}) {
    for (const bool contrastive : {true, false}) {
      Workbench b(Device::Cuda(1));
      for (const sim::LaunchRecord& launch : Profile(b, "Pair loss", "BandProduct", 2, [&] {
             return Loss(b, contrastive, dtype, contrastive ? 4096 : 1024);
           })) {
        EXPECT_GT(launch.counts.tensor_instructions, 0);
      }
    }
  }
}

TEST(PairLossBudget, NearPairsOfALargeBatchFillTheGpu) {
  Workbench b(Device::Cuda(1));
  sim::SampleBlocks([](const std::string&, int64_t, int64_t) { return false; });
  sim::RecordLaunches();
  const PairLossInputs in{b.Sparse(kF32, {65536, 128}), b.Sparse(kI64, {65536})};
  EXPECT_OK(ContrastiveLoss(b.ctx(), in, {.grad_embeddings = b.Sparse(kF32, {65536, 128})},
                            {.anchors = {0, 64}}));
  EXPECT_OK(b.ctx().Synchronize());
  std::vector<int64_t> grids;
  for (const sim::LaunchRecord& launch : sim::TakeLaunches()) {
    if (absl::StrContains(launch.kernel, "Near")) grids.push_back(launch.blocks);
  }
  EXPECT_THAT(grids, ::testing::ElementsAre(Ge(kMultiprocessors), Ge(kMultiprocessors)));
}

// Workspace is allocated on the host's side, so no block needs to run.
int64_t Workspace(int64_t rows, bool contrastive, Mining mining) {
  Workbench b(Device::Cuda(1));
  sim::SampleBlocks([](const std::string&, int64_t, int64_t) { return false; });
  EXPECT_OK(Loss(b, contrastive, kF32, rows, mining));
  EXPECT_OK(b.ctx().Synchronize());
  return b.ctx().peak_workspace_bytes();
}

TEST(PairLossBudget, MemoryIsLinear) {
  for (int kind = 0; kind < 3; ++kind) {
    const Mining mining = kind == 2 ? Mining::kBatchHard : Mining::kAll;
    const int64_t half = Workspace(32768, kind == 0, mining),
                  whole = Workspace(65536, kind == 0, mining);
    Report("MB of workspace at 65536 x 128", static_cast<double>(whole) / 1e6);
    EXPECT_LT(whole, 256'000'000);
    EXPECT_LE(whole, 2 * half);
  }
}

TEST(PairLossBudget, RepeatingOneIndexCostsNothingMore) {
  const auto instructions = [](int64_t distinct) {
    Workbench b(Device::Cuda(1));
    const TensorView rows = b.PutIndices(Random(1).Below(1 << 16, distinct));
    sim::RecordLaunches();
    EXPECT_OK(GatherPairsBackward(b.ctx(), {rows, rows}, b.Sparse(kF32, rows.shape),
                                  b.Sparse(kF32, {256, 256})));
    EXPECT_OK(b.ctx().Synchronize());
    // The worst warp of each launch, so that one long serial sum shows.
    double longest = 0;
    for (const sim::LaunchRecord& launch : sim::TakeLaunches())
      longest += static_cast<double>(launch.longest_warp);
    return longest;
  };
  AtMost("Gather backward of one repeated pair", "longest warp, per that of random pairs",
         instructions(1) / instructions(256), 1);
}

}  // namespace
}  // namespace keel::testing
