#include "benchmarks/workloads/sharded.h"

#include "benchmarks/harness/simulated.h"
#include "benchmarks/tests/testing.h"

namespace keel::benchmarks {
namespace {

TEST(SimulatedSharded, RunsOnOneToThreeGpus) {
  EXPECT_EXIT(RunMain({"--quick", "--devices=3,1,2"}, Simulated(ShardedHooks())),
              ::testing::ExitedWithCode(0), "cuda:3.1.2");
  EXPECT_EQ(LastResults().measurements.size(), 3 * 7);
}

}  // namespace
}  // namespace keel::benchmarks
