// The bridge between Python and a Context.

#ifndef KEEL_PYTHON_BINDING_CONTEXT_H_
#define KEEL_PYTHON_BINDING_CONTEXT_H_

#include <atomic>
#include <mutex>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "guards/context.h"
#include "python/binding/errors.h"
#include "python/binding/tensor.h"

namespace keel::python {

using Body = absl::FunctionRef<absl::Status(Context&)>;

// A context that any Python thread may use.
class SharedContext {
 public:
  // `ordinal` is -1 for the CPU. `allocate(bytes)` returns a tensor, or is None. `gomp_parallel` is
  // the address of that OpenMP function, or 0.
  SharedContext(int ordinal, uintptr_t stream, int threads, uintptr_t gomp_parallel,
                const nb::object& allocate);

  // Runs `body` without the GIL, and raises its error or delivers its faults. They are `late` if
  // they come from earlier calls.
  void Run(Body body, bool late = false);

  bool MayHaveFault();

  // Another on the same device, stream and threads.
  Context Twin() const;

 private:
  Device device_;
  ContextOptions options_;
  nb::object allocate_;
  Context context_;
  std::mutex mutex_;
  std::atomic<std::thread::id> user_;
};

// The first argument of every operation: where it runs, and what becomes of its faults.
struct Call {
  void Run(Body body) const;

  SharedContext* context;
  FaultPolicy policy;
  bool wait;  // For the faults of this call.
};

}  // namespace keel::python

#endif  // KEEL_PYTHON_BINDING_CONTEXT_H_
