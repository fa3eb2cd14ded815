// The inside of a Context, shared with Operation, Copy and the matrix products.

#ifndef KEEL_GUARDS_INTERNAL_CONTEXT_STATE_H_
#define KEEL_GUARDS_INTERNAL_CONTEXT_STATE_H_

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "guards/context.h"
#include "guards/internal/cuda/platform.h"
#include "guards/thread_pool.h"

namespace keel::internal {

struct ContextState {
  ~ContextState();
  absl::Status ReadFault(FaultWait wait);

  Device device;
  std::unique_ptr<GpuQueue> gpu;     // On a GPU,
  std::unique_ptr<ThreadPool> pool;  // or on the CPU, where faults go straight to `records`.
  std::shared_ptr<Allocator> own_allocator;
  Allocator* allocator = nullptr;
  std::function<bool()> cancelled;
  MultiplyMatrices multiply;
  std::shared_ptr<void> cublas;  // Its handle, once a product has needed one.

  FaultRecords records = {};
  uint32_t raised = 0;
  uint64_t calls = 0;
  FaultPolicy policy;
  std::optional<Fault> last_fault;
  std::vector<Fault> last_faults;

  int64_t workspace_bytes = 0, peak_workspace_bytes = 0;
};

}  // namespace keel::internal

#endif  // KEEL_GUARDS_INTERNAL_CONTEXT_STATE_H_
