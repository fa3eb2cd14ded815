// An Operation is the scope of one call: Keel's own kernels are written on it, and yours can be.
// While it lives, the context's GPU is current and an NVTX range is open. It checks arguments,
// lends workspace and launches kernels, and its errors start with "name on device:".
//
//   absl::Status Lookup(keel::Context& ctx, const keel::TensorView& ids, ...) {
//     keel::Operation op(ctx, "lookup");
//     KEEL_RETURN_IF_ERROR(op.Check({{"ids", ids}}, {{"out", out}}));
//     const keel::FaultSink faults = op.Faults({&kIds, ids.size(), {rows}});
//     return op.Launch(LookupKernel, {blocks, 256}, ids.as<int64_t>(), faults, ...);
//   }
//
// Call Check() first, even with no tensors: it also reports a GPU that could not be selected.

#ifndef KEEL_GUARDS_OPERATION_H_
#define KEEL_GUARDS_OPERATION_H_

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <tuple>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "guards/context.h"
#include "guards/device_guard.h"
#include "guards/fault_sink.h"
#include "guards/launch_config.h"
#include "guards/tensor_view.h"
#include "guards/thread_pool.h"
#include "guards/workspace.h"

namespace keel {

struct Argument {
  const char* name;
  const TensorView& view;
  // For an output: the input that it may be exactly the same view as, to work in place.
  const TensorView* may_be = nullptr;
};

// Whether an InvalidArgument is about a tensor's dtype. Bindings raise a type error for those.
bool IsWrongDType(const absl::Status& status);
absl::Status MarkWrongDType(absl::Status status);

class Operation {
 public:
  // `name` must have static storage duration.
  Operation(Context& context, const char* name);
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  ~Operation();

  Context& context() const { return context_; }
  Device device() const { return context_.device(); }
  ThreadPool& pool() const;         // On the CPU only.
  const GpuLimits& limits() const;  // On a GPU only.

  // Checks that each tensor given is well formed and really lives on the context's device, and that
  // no output overlaps itself or another argument.
  absl::Status Check(std::initializer_list<Argument> inputs,
                     std::initializer_list<Argument> outputs) const;
  // Checks that a tensor was given, with one of `dtypes`, and with `shape`. An extent of -1 is
  // free.
  absl::Status Expect(const Argument& argument, std::initializer_list<DType> dtypes) const;
  absl::Status Expect(const Argument& argument, std::initializer_list<DType> dtypes,
                      const Dims& shape) const;
  // The same, but the tensor may be absent.
  absl::Status ExpectIfGiven(const Argument& argument, std::initializer_list<DType> dtypes,
                             const Dims& shape) const;

  template <typename... Pieces>
  absl::Status Invalid(const Pieces&... pieces) const {
    return Annotate(absl::InvalidArgumentError(absl::StrCat(pieces...)));
  }
  // Puts "name on device:" before an error.
  absl::Status Annotate(const absl::Status& status) const;
  // For the cudaError_t of a call that you make yourself, such as CUB's.
  absl::Status FromCuda(int error, std::string_view what) const;

  // Uninitialised workspace, which goes back in stream order when the operation ends.
  absl::StatusOr<TensorView> Scratch(DType dtype, const Dims& shape);
  template <typename T>
  absl::StatusOr<T*> Scratch(int64_t count) {
    absl::StatusOr<TensorView> bytes = Scratch(DType::kU8, {count, sizeof(T)});
    if (!bytes.ok()) return bytes.status();
    return bytes->as<T>();
  }

  // On the CPU: runs body(begin, end, worker) over [0, size) in pieces of `grain`, as the pool
  // does. Cancelled, with pieces left out, if ContextOptions::cancelled says so.
  absl::Status ForRanges(int64_t size, int64_t grain,
                         absl::FunctionRef<void(int64_t, int64_t, int)> body);

  // Sets bytes on the context's device to zero, in stream order.
  absl::Status Zero(void* pointer, int64_t bytes);
  // Waits for queued work and reads device memory. Leaves faults for Synchronize() to report.
  absl::Status Read(void* host, const void* pointer, int64_t bytes);

  // Where this call's kernels record bad values.
  FaultSink Faults(const FaultSite& site);

  // Launches `kernel` on the context's stream, with the arguments converted to its parameters.
  template <typename... Parameters, typename... Arguments>
  absl::Status Launch(void (*kernel)(Parameters...), const LaunchConfig& config,
                      const Arguments&... arguments) {
    std::tuple<Parameters...> values(arguments...);
    return std::apply(
        [&](auto&... value) {
          void* pointers[] = {&value..., nullptr};
          return LaunchErased(reinterpret_cast<const void*>(kernel), config, pointers);
        },
        values);
  }

  // What __CUDA_ARCH__ / 10 is in the code that this GPU runs for `kernel`. That is lower than the
  // GPU's own number when the driver compiles older PTX.
  template <typename... Parameters>
  absl::StatusOr<int> Architecture(void (*kernel)(Parameters...)) {
    return ArchitectureErased(reinterpret_cast<const void*>(kernel));
  }

 private:
  absl::Status CheckPlacement(const Argument& argument) const;
  absl::Status RequireGpu() const;
  absl::Status LaunchErased(const void* kernel, const LaunchConfig& config, void** arguments);
  absl::StatusOr<int> ArchitectureErased(const void* kernel);

  Context& context_;
  const char* name_;
  absl::StatusOr<DeviceGuard> guard_;
  Workspace workspace_;
  uint64_t first_call_ = 0;
  int64_t next_poll_ms_ = 0;
};

}  // namespace keel

#endif  // KEEL_GUARDS_OPERATION_H_
