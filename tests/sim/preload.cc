// What python/tests/simulator calls through ctypes.

#include <string>

#include "absl/strings/str_join.h"
#include "tests/sim/ptx/program.h"
#include "tests/sim/runtime/machine.h"
#include "tests/sim/sim.h"

using namespace keel::sim;  // NOLINT(google-build-using-namespace): these must be global.

namespace {

const char* Keep(std::string text) {
  thread_local std::string kept;
  return (kept = std::move(text)).c_str();
}

}  // namespace

extern "C" {

// One to a line.
const char* keel_sim_take_violations() { return Keep(absl::StrJoin(TakeViolations(), "\n")); }

const char* keel_sim_take_launches() {
  return Keep(absl::StrJoin(TakeLaunches(), "\n", [](std::string* out, const LaunchRecord& launch) {
    absl::StrAppend(out, launch.gpu, " ", launch.kernel);
  }));
}

void keel_sim_record_launches() { RecordLaunches(); }
int64_t keel_sim_host_waits() { return HostWaits(); }
bool keel_sim_started(int gpu) { return PrimaryContextActive(gpu); }

// Runs what a kernel launched now on that stream of `gpu` would come after. It is no wait of the
// host's, and is not counted as one. During a capture it runs nothing, and sets `capturing`.
cudaError_t keel_sim_reach(int gpu, cudaStream_t handle, bool* capturing) {
  return DriverCall(__func__, [&](Machine& m) {
    m.Activate(gpu);
    CUstream_st& stream = handle != nullptr ? m.Stream(handle) : *m.gpu(gpu).default_stream;
    *capturing = stream.capture != nullptr;
    if (*capturing) return;
    m.Enqueue(stream, {});
    Require(m.Advance(stream.end()), cudaErrorNotReady);
    Require(m.gpu(gpu).sticky == cudaSuccess, m.gpu(gpu).sticky);
  });
}

// Where the host finds those bytes of `gpu`, and a flag for each that says whether it was written.
// The flags are null if all were.
cudaError_t keel_sim_map(int gpu, uint64_t address, uint64_t bytes, uint8_t** data,
                         uint8_t** written) {
  return DriverCall(__func__, [&](Machine& m) {
    const Allocation* allocation = m.memory.Find(address);
    Require(allocation != nullptr && allocation->gpu == gpu && allocation->Contains(address, bytes),
            cudaErrorIllegalAddress);
    const uint64_t offset = address - allocation->base;
    *data = allocation->data.get() + offset;
    *written = allocation->all_written ? nullptr : allocation->written.get() + offset;
  });
}

}  // extern "C"
