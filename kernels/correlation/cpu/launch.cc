// Divides the work between threads, within an image as well as across the batch.

#include <algorithm>
#include <cstring>

#include "guards/status_macros.h"
#include "kernels/correlation/cpu/kernels.h"
#include "kernels/correlation/internal/backends.h"

namespace keel::internal::correlation {
namespace {

constexpr int kPackRows = 4;
constexpr int kTasksPerThread = 4;
constexpr int kFewestChannels =
    16;  // In a task of the gradient, which rearranges the volume for each.

constexpr int64_t kPackedBytes = 16 << 20;  // For each input, unless one batch entry has more.

// An odd number of cache lines spreads the channels over all sets of the cache.
int64_t PackedPitch(const Problem& p) {
  return ((CeilDiv<int64_t>(p.x.Length(), kRowGap) + 1) | 1) * kRowGap;
}

absl::StatusOr<Packed> Pack(Operation& op, Workspace& workspace, const Problem& p,
                            const Image& image) {
  const int64_t pitch = PackedPitch(p),
                rows = int64_t{p.images} * p.y.size * p.x.phases() * p.channels;
  const DType wide = AccumulatorOf(p.dtype);
  KEEL_ASSIGN_OR_RETURN(const TensorView storage, workspace.Allocate(wide, {rows + 1, pitch}));
  std::memset(storage.data, 0, int64_t{kRowGap} * SizeOf(wide));
  const Packed packed{storage.data, pitch};
  const auto pack = GetCpuKernels(p.dtype).pack;
  const int per_image = CeilDiv(p.y.size, kPackRows);
  KEEL_RETURN_IF_ERROR(
      op.ForRanges(int64_t{p.images} * per_image, 1, [&](int64_t task, int64_t, int) {
        const int y = static_cast<int>(task % per_image) * kPackRows;
        pack(p, image, packed, static_cast<int>(task / per_image), y,
             std::min(kPackRows, p.y.size - y));
      }));
  return packed;
}

int64_t RowGroups(const Problem& p) {
  return int64_t{p.images} * p.y.phases() * CeilDiv(p.y.Length(), kTaskRows);
}

RowGroup RowGroupAt(const Problem& p, int64_t index) {
  const int per_phase = CeilDiv(p.y.Length(), kTaskRows);
  return {static_cast<int>(index / per_phase / p.y.phases()),
          static_cast<int>(index / per_phase % p.y.phases()),
          static_cast<int>(index % per_phase) * kTaskRows};
}

// Runs body(task, scratch) with `size` accumulators of scratch for each thread.
template <typename Body>
absl::Status RunTasks(Operation& op, const Problem& p, int64_t tasks, int64_t grain, int64_t size,
                      Body body) {
  Workspace workspace(op.context());
  KEEL_ASSIGN_OR_RETURN(
      const TensorView scratch,
      workspace.Allocate(AccumulatorOf(p.dtype), {op.pool().threads(), RoundUp(size, kRowGap)}));
  grain = std::min(grain, CeilDiv(tasks, int64_t{kTasksPerThread} * op.pool().threads()));
  return op.ForRanges(tasks, grain, [&](int64_t begin, int64_t end, int worker) {
    void* mine = scratch.Slice(0, worker, worker + 1).data;
    for (int64_t task = begin; task < end; ++task) body(task, mine);
  });
}

absl::Status ProductOfPart(Operation& op, const Problem& p) {
  Workspace workspace(op.context());
  KEEL_ASSIGN_OR_RETURN(const Packed first, Pack(op, workspace, p, p.input1));
  KEEL_ASSIGN_OR_RETURN(const Packed second, Pack(op, workspace, p, p.input2));
  const auto product = GetCpuKernels(p.dtype).product;
  const int reaches = p.y.patch + kTaskRows - 1;
  return RunTasks(op, p, RowGroups(p) * reaches, int64_t{4} * reaches,
                  int64_t{kTaskRows} * p.x.phases() * p.x.patch * first.pitch,
                  [&](int64_t task, void* scratch) {
                    product(p, first, second, RowGroupAt(p, task / reaches),
                            static_cast<int>(task % reaches), scratch);
                  });
}

absl::Status GradientOfPart(Operation& op, const Problem& p) {
  Workspace workspace(op.context());
  KEEL_ASSIGN_OR_RETURN(const Packed source, Pack(op, workspace, p, p.source()));
  const auto gradient = GetCpuKernels(p.dtype).gradient;
  const auto wanted =
      static_cast<int>(CeilDiv(int64_t{kTasksPerThread} * op.pool().threads(), RowGroups(p)));
  const int channels = RoundUp(CeilDiv(p.channels, wanted), kFewestChannels),
            parts = CeilDiv(p.channels, channels);
  return RunTasks(op, p, RowGroups(p) * parts, 2,
                  int64_t{kTaskRows} * (p.x.patch + channels) * source.pitch,
                  [&](int64_t task, void* scratch) {
                    const int first = static_cast<int>(task % parts) * channels;
                    gradient(p, source, RowGroupAt(p, task / parts), first,
                             std::min(channels, p.channels - first), scratch);
                  });
}

// Packing pads each row, which for tiny images is many times their size. So a large batch goes a
// few entries at a time.
template <absl::Status (*kRun)(Operation&, const Problem&)>
absl::Status InParts(Operation& op, const Problem& whole) {
  const int64_t size = SizeOf(whole.dtype), wide = SizeOf(AccumulatorOf(whole.dtype)),
                entries = whole.images / whole.groups;
  const int64_t rows = int64_t{whole.groups} * whole.channels * whole.y.size * whole.x.phases(),
                step = std::max<int64_t>(kPackedBytes / wide / PackedPitch(whole) / rows, 1);
  for (int64_t first = 0; first < entries; first += step) {
    Problem p = whole;
    p.images = static_cast<int>(std::min(step, entries - first)) * p.groups;
    const auto advance = [&](auto& tensor, int64_t element) {
      if (tensor.data != nullptr)
        tensor.data = static_cast<char*>(tensor.data) + first * tensor.batch * element;
    };
    for (Image* image : {&p.input1, &p.input2, &p.gradient}) advance(*image, size);
    advance(p.volume, p.wide_volume ? wide : size);
    KEEL_RETURN_IF_ERROR(kRun(op, p));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Product(OnCpu, Operation& op, const Problem& p) {
  return InParts<ProductOfPart>(op, p);
}

absl::Status Gradient(OnCpu, Operation& op, const Problem& p) {
  return InParts<GradientOfPart>(op, p);
}

absl::Status Windows(OnCpu, Operation& op, const Problem& p, WindowPass pass, const Volume& outer) {
  const auto windows = GetCpuKernels(p.dtype).windows;
  const int height = pass == WindowPass::kSum ? p.y.outputs : p.y.size;
  return RunTasks(op, p, int64_t{p.images} * p.y.patch * p.x.patch * height, 256,
                  p.x.size + p.x.outputs, [&](int64_t task, void* scratch) {
                    const int64_t plane = task / height;
                    windows(p, pass, outer, static_cast<int>(plane / p.x.patch / p.y.patch),
                            static_cast<int>(plane / p.x.patch % p.y.patch),
                            static_cast<int>(plane % p.x.patch), static_cast<int>(task % height),
                            scratch);
                  });
}

}  // namespace keel::internal::correlation
