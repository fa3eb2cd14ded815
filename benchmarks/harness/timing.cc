#include "benchmarks/harness/timing.h"

#include <algorithm>
#include <chrono>

#include "benchmarks/harness/ceilings.h"
#include "guards/buffer.h"
#include "guards/operation.h"
#include "guards/status_macros.h"

namespace keel::benchmarks {
namespace {

class CpuStopwatch final : public Stopwatch {
 public:
  explicit CpuStopwatch(Work work) : work_(std::move(work)) {}

  absl::StatusOr<double> Warm() override {
    const auto start = std::chrono::steady_clock::now();
    KEEL_RETURN_IF_ERROR(work_());
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  absl::StatusOr<double> Cold() override { return 0; }

 private:
  Work work_;
};

// A ceiling is the best that was seen.
absl::StatusOr<double> Rate(Context& context, double amount,
                            const std::function<absl::Status(Operation&)>& body) {
  const auto work = [&] {
    Operation op(context, "ceiling");
    return body(op);
  };
  KEEL_ASSIGN_OR_RETURN(const std::unique_ptr<Stopwatch> stopwatch,
                        Stopwatch::Start(context, work, true));
  double best = 0;
  for (int i = 0; i < 5; ++i) {
    KEEL_ASSIGN_OR_RETURN(const double seconds, stopwatch->Warm());
    best = std::max(best, amount / seconds);
  }
  return best;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Stopwatch>> Stopwatch::Start(Context& context, Work work,
                                                            bool capturable) {
  KEEL_RETURN_IF_ERROR(work());
  if constexpr (kCudaBuild) {
    if (context.device().is_cuda()) return StartGpuStopwatch(context, std::move(work), capturable);
  }
  return std::make_unique<CpuStopwatch>(std::move(work));
}

absl::Status MeasureCeilings(Device device, Column& column) {
  KEEL_ASSIGN_OR_RETURN(Context context, Context::Create(device));
  const int64_t bytes = int64_t{device.is_cuda() ? 1024 : 400} << 20;  // Far more than any cache.
  KEEL_ASSIGN_OR_RETURN(const Buffer memory, Buffer::Allocate(device, DType::kU8, {bytes}));
  auto* const data = memory.view().as<float>();
  KEEL_RETURN_IF_ERROR(Operation(context, "ceiling").Zero(data, bytes));
  if constexpr (kCudaBuild) {
    if (device.is_cuda()) {
      const int64_t blocks = int64_t{16} * Operation(context, "ceiling").limits().multiprocessors;
      const auto rate = [&](Ceiling kind, double amount) {
        return Rate(context, amount, [&](Operation& op) {
          return op.Launch(GetCeilingKernel(kind), {blocks, kCeilingThreads}, data, bytes / 16);
        });
      };
      const auto steps = static_cast<double>(blocks * kCeilingThreads * kCeilingSteps);
      KEEL_ASSIGN_OR_RETURN(column.bytes_ceiling, rate(Ceiling::kRead, bytes));
      KEEL_ASSIGN_OR_RETURN(column.f32_ceiling, rate(Ceiling::kF32, 2 * steps));
      KEEL_ASSIGN_OR_RETURN(
          const int architecture,
          Operation(context, "ceiling").Architecture(GetCeilingKernel(Ceiling::kTf32)));
      if (architecture < 80) return absl::OkStatus();
      KEEL_ASSIGN_OR_RETURN(column.tf32_ceiling, rate(Ceiling::kTf32, 2 * steps * 16 * 8 * 8 / 32));
      KEEL_ASSIGN_OR_RETURN(column.f16_ceiling, rate(Ceiling::kF16, 2 * steps * 16 * 8 * 16 / 32));
      return absl::OkStatus();
    }
  }
  constexpr int64_t kPiece = 1 << 18;
  KEEL_ASSIGN_OR_RETURN(column.bytes_ceiling, Rate(context, bytes, [&](Operation& op) {
                          op.pool().RunRanges(bytes / 4, kPiece,
                                              [&](int64_t begin, int64_t end, int) {
                                                ReadOnCpu(data + begin, end - begin);
                                              });
                          return absl::OkStatus();
                        }));
  const int64_t tasks = int64_t{16} * context.threads();
  KEEL_ASSIGN_OR_RETURN(
      column.f32_ceiling,
      Rate(context, MultiplyOnCpu(data) * static_cast<double>(tasks), [&](Operation& op) {
        op.pool().Run(tasks, [&](int64_t task, int) { MultiplyOnCpu(data + 64 * task); });
        return absl::OkStatus();
      }));
  return absl::OkStatus();
}

}  // namespace keel::benchmarks
