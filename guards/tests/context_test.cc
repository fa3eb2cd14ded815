// What a context promises on every device, shown with the example kernel.

#include "guards/context.h"

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <limits>
#include <thread>

#include "absl/strings/str_cat.h"
#include "examples/lookup.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "guards/copy.h"
#include "guards/operation.h"
#include "tests/support/workbench.h"

namespace keel::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using enum DType;

KEEL_DEVICE_SUITE(ContextTest);

// Looks `ids` up in a table of ten, on `context`.
TensorView LookUp(Workbench& b, Context& context, const Integers& ids) {
  const TensorView out = b.Out(kF32, {std::ssize(ids)});
  EXPECT_OK(example::Lookup(context, b.Put(kF32, {10}, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9}),
                            b.PutIndices(ids), out));
  return out;
}

TEST_P(ContextTest, AFaultHasTheLowestPositionAndItsWholeValue) {
  using Limits = std::numeric_limits<int64_t>;
  for (const int64_t value :
       {int64_t{10}, int64_t{-1}, (int64_t{1} << 32) + 1, Limits::min(), Limits::max()}) {
    Integers ids(40000, 3);
    for (int64_t i = 700; i < 40000; i += 3) ids[i] = i;
    ids[699] = value;
    LookUp(*bench, ctx(), ids);
    EXPECT_TRUE(
        Faults(ctx().Synchronize(), {absl::StrCat("lookup on ", device(), ": ids[699] = ", value,
                                                  " is outside [0, 10). 13101 of 40000 ids")}));
    EXPECT_EQ(ctx().last_fault()->lowest, std::min<int64_t>(value, 700));
    EXPECT_EQ(ctx().last_fault()->highest, std::max<int64_t>(value, 39997));
    EXPECT_OK(ctx().Synchronize());
    EXPECT_THAT(bench->Get(LookUp(*bench, ctx(), {9, 2})), ElementsAre(9, 2));
  }
}

TEST_P(ContextTest, TheFirstFaultyCallIsReportedAndLaterOnesCounted) {
  LookUp(*bench, ctx(), {1, 1, 11});
  LookUp(*bench, ctx(), {12, 13});
  EXPECT_TRUE(Faults(ctx().Synchronize(), {"ids[2] = 11", "1 of 3", "Later calls met 2 more."}));
}

TEST_P(ContextTest, PollReportsFinishedWork) {
  EXPECT_OK(ctx().Poll());
  bench->Get(LookUp(*bench, ctx(), {10}));
  EXPECT_TRUE(ctx().may_have_fault());
  EXPECT_TRUE(Faults(ctx().Poll(), {"ids[0] = 10"}));
  EXPECT_FALSE(ctx().may_have_fault());
  EXPECT_OK(ctx().Poll());
}

TEST_P(ContextTest, PoliciesMuteOrPlaceFaults) {
  ctx().SetFaultPolicy({.muted = true});
  EXPECT_TRUE(Within(bench->Get(LookUp(*bench, ctx(), {10})), {NAN}, 0));
  EXPECT_OK(ctx().Synchronize());
  ctx().SetFaultPolicy({.rank = 2, .first_row = 100});
  LookUp(*bench, ctx(), {0, 10});
  EXPECT_TRUE(Faults(ctx().Synchronize(), {"(rank 2): ids[101] = 10"}));
}

TEST_P(ContextTest, AnUnreadFaultIsLogged) {
  ::testing::internal::CaptureStderr();
  {
    Context context = Must(Context::Create(device()));
    LookUp(*bench, context, {10});
  }
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("ids[0] = 10"));
}

TEST_P(ContextTest, SurvivesRunningOutOfMemory) {
  constexpr int64_t kHuge = int64_t{1} << 50;
  constexpr absl::StatusCode kExhausted = absl::StatusCode::kResourceExhausted;
  EXPECT_TRUE(Fails(Buffer::Allocate(device(), kU8, {kHuge}).status(), kExhausted,
                    {"1125899906842624 bytes"}));
  EXPECT_TRUE(
      Fails(Operation(ctx(), "greedy").Scratch<char>(kHuge).status(), kExhausted, {"greedy on"}));
  EXPECT_TRUE(Fails(Operation(ctx(), "greedy").Scratch(kF32, {kHuge, kHuge}).status(), kExhausted,
                    {"does not fit"}));
  EXPECT_THAT(bench->Get(LookUp(*bench, ctx(), {4})), ElementsAre(4));
}

TEST_P(ContextTest, WorkspaceComesFromTheCallersAllocator) {
  struct Lender : Allocator {
    absl::StatusOr<void*> Allocate(size_t bytes, Stream) override {
      lent += bytes;
      return memory;
    }
    void Deallocate(void*, size_t bytes, Stream) override { lent -= bytes; }
    void* memory = nullptr;
    size_t lent = 0;
  };
  const auto lender = std::make_shared<Lender>();
  lender->memory = bench->Out(kF32, {25}).data;
  Context context = Must(Context::Create(device(), {.allocator = lender}));
  {
    Operation op(context, "borrow");
    EXPECT_EQ(Must(op.Scratch<float>(25)), lender->memory);
    EXPECT_EQ(lender->lent, 100);
  }
  EXPECT_EQ(lender->lent, 0);
  EXPECT_EQ(context.peak_workspace_bytes(), 100);
}

TEST_P(ContextTest, MalformedViewsAreRefused) {
  const TensorView good = bench->Out(kF32, {4, 2});
  const auto check = [&](const TensorView& view) {
    return Operation(ctx(), "op").Check({}, {{"x", view}});
  };
  EXPECT_OK(check(good));
  EXPECT_TRUE(
      Refuses(check({nullptr, kF32, {2}, device()}), {"x has 2 elements and a null pointer"}));
  EXPECT_TRUE(Refuses(check({good.as<char>() + 2, kF32, {2}, device()}), {"not aligned"}));
  EXPECT_TRUE(Refuses(check({good.data, kF32, {4, 2}, {0, 1}, device()}), {"share memory"}));
  EXPECT_TRUE(Refuses(check({good.data, kF32, {4, 2}, {1}, device()}), {"not a tensor"}));
  EXPECT_TRUE(Refuses(check(good.Slice(0, 3, 5)), {"not a tensor"}));
  EXPECT_TRUE(Refuses(check({good.data, kF32, {2}, Device::Cuda(77)}), {"x is on cuda:77"}));
}

TEST_P(ContextTest, CopiesToAndFromTheCpu) {
  Workbench host(Device::Cpu());
  const TensorView there = bench->Out(kF32, {3}), back = host.Out(kF32, {3});
  ASSERT_OK(Copy(ctx(), there, host.ctx(), host.Put(kF32, {3}, {1, 2, 3})));
  ASSERT_OK(Copy(host.ctx(), back, ctx(), there));
  EXPECT_THAT(host.Get(back), ElementsAre(1, 2, 3));
  EXPECT_TRUE(Refuses(Copy(host.ctx(), back.Slice(0, 0, 2), ctx(), there),
                      {"to has shape [2]; expected [3]"}));
  EXPECT_TRUE(
      Refuses(Copy(host.ctx(), back, ctx(), there.Slice(0, 0, 3, 2)), {"from has strides [2]"}));
}

TEST_P(ContextTest, ContextsOnDifferentThreadsAreIndependent) {
  std::vector<std::jthread> threads;
  for (int64_t id = 8; id < 12; ++id) {
    threads.emplace_back([id, this] {
      Workbench b(device());
      for (int round = 0; round < 5; ++round) {
        const TensorView out = LookUp(b, b.ctx(), Integers(10000, id));
        const absl::Status status = b.ctx().Synchronize();
        EXPECT_TRUE(id < 10 ? IsOk(status)
                            : Faults(status, {absl::StrCat("ids[0] = ", id), "10000 of 10000"}));
        EXPECT_TRUE(Within(b.Get(out), Values(10000, id < 10 ? id : NAN), 0));
      }
    });
  }
}

TEST(ThreadPool, RunsEachTaskOnceEvenInAForkedChild) {
  ThreadPool pool(3);
  const auto works = [&] {
    std::vector<std::atomic<int>> runs(1000);
    for (int round = 0; round < 50; ++round)
      pool.Run(1000, [&](int64_t task, int worker) { runs[task] += worker < 3; });
    return std::count(runs.begin(), runs.end(), 50) == 1000;
  };
  ASSERT_TRUE(works());
#ifndef __SANITIZE_THREAD__  // ThreadSanitizer does not allow threads in a forked child.
  const pid_t child = fork();
  if (child == 0) _exit(works() ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
#endif
}

TEST_P(ContextTest, EachFaultyCallIsKeptWithItsTagUpToTheLimit) {
  for (int call = 0; call < kFaultRecords + 2; ++call) {
    ctx().SetFaultPolicy({.tag = 100 + call});
    LookUp(*bench, ctx(), {1, 10 + call});
  }
  EXPECT_TRUE(Faults(ctx().SynchronizeDevice(), {"ids[1] = 10", "Later calls met 65 more."}));
  ASSERT_EQ(ctx().last_faults().size(), kFaultRecords);
  for (int call = 0; call < kFaultRecords; ++call) {
    const Fault& fault = ctx().last_faults()[call];
    EXPECT_EQ(std::tuple(fault.site.tag, fault.value, fault.later),
              std::tuple(100 + call, 10 + call, call == kFaultRecords - 1 ? 2 : 0));
  }
  EXPECT_OK(ctx().Synchronize());
}

TEST(CpuContext, ALongCallCanBeCancelledAndAShortOneIsNotAsked) {
  int asked = 0;
  Context context = Must(
      Context::Create(Device::Cpu(), {.threads = 1, .cancelled = [&] { return ++asked > 0; }}));
  std::atomic<int> done = 0;
  const auto slow = [&](int64_t, int64_t, int) {
    ++done;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  };
  EXPECT_OK(Operation(context, "short").ForRanges(1, 1, slow));
  EXPECT_TRUE(Fails(Operation(context, "long").ForRanges(1000, 1, slow),
                    absl::StatusCode::kCancelled, {"long on cpu"}));
  EXPECT_EQ(asked, 1);
  EXPECT_LT(done, 20);
}

}  // namespace
}  // namespace keel::testing
