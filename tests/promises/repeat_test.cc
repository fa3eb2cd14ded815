// Every operation gives the same bits each time: on another context, and replayed from a CUDA
// graph.

#ifndef KEEL_CPU_ONLY
#include <cuda_runtime_api.h>
#endif

#include "gtest/gtest.h"
#include "guards/device_guard.h"
#include "tests/promises/catalogue.h"

namespace keel::testing {
namespace {

KEEL_DEVICE_SUITE(RepeatTest);

// Captures `entry` on a context that has never run it, and replays it twice.
void Replay([[maybe_unused]] const Entry& entry, [[maybe_unused]] Context& context,
            [[maybe_unused]] Workbench& bench) {
#ifndef KEEL_CPU_ONLY
  const DeviceGuard guard = Must(DeviceGuard::Enter(context.device()));
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  ASSERT_EQ(cudaStreamBeginCapture(context.stream(), cudaStreamCaptureModeGlobal), cudaSuccess);
  EXPECT_OK(entry.run(context));
  ASSERT_EQ(cudaStreamEndCapture(context.stream(), &graph), cudaSuccess);
  ASSERT_EQ(cudaGraphInstantiate(&executable, graph, 0), cudaSuccess);
  EXPECT_OK(context.Synchronize());
  EXPECT_TRUE(bench.Untouched(entry.output));
  for (int replay = 0; replay < 2; ++replay)
    EXPECT_EQ(cudaGraphLaunch(executable, context.stream()), cudaSuccess);
  EXPECT_OK(context.Synchronize());
  cudaGraphExecDestroy(executable);
  cudaGraphDestroy(graph);
#endif
}

TEST_P(RepeatTest, TheSameInputGivesTheSameBits) {
  for (const DType dtype : kFloats) {
    const std::vector<Entry> first = EveryKernel(*bench, dtype),
                             second = EveryKernel(*bench, dtype);
    for (size_t i = 0; i < first.size(); ++i) {
      SCOPED_TRACE(first[i].name);
      ASSERT_OK(first[i].run(ctx()));
      Context other = Must(Context::Create(device(), {.threads = 1}));
      if (device().is_cuda()) {
        Replay(second[i], other, *bench);
      } else {
        ASSERT_OK(second[i].run(other));
      }
      EXPECT_FALSE(bench->Untouched(first[i].output));
      EXPECT_EQ(bench->Get(second[i].output), bench->Get(first[i].output));
    }
  }
}

}  // namespace
}  // namespace keel::testing
