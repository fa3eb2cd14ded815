// Simulated GPUs: a test-only replacement of the CUDA runtime that runs the PTX of the object files
// it is linked with. Depend on //tests/sim and write ordinary CUDA host code; this header is only
// for shaping the machine and looking inside it.
//
// Queued work runs as late as CUDA allows, so a missing dependency shows. What hardware would
// punish becomes a violation, and a sticky error on that GPU. An unknown instruction aborts, and an
// unknown runtime call fails to link. The simulator counts and never times.

#ifndef KEEL_TESTS_SIM_SIM_H_
#define KEEL_TESTS_SIM_SIM_H_

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace keel::sim {

struct GpuSpec {
  int compute_capability = 90;  // 75, 80, 86 or 90. It also sets the limits and the name.
  int64_t memory_bytes = int64_t{64} << 30;
  bool mig = false;
};

struct MachineSpec {
  // In PCI order, as nvidia-smi numbers them. CUDA puts the fastest first.
  std::vector<GpuSpec> gpus = std::vector<GpuSpec>(4);
  int driver_version = 13000;  // 0 for no driver.
  bool nvml = true;
};

// Call before the process first uses CUDA, which is also when CUDA_VISIBLE_DEVICES is read.
void Configure(const MachineSpec& spec);

// GPUs are named by CUDA ordinal from here on.

struct Defects {
  bool wrong_arithmetic = false;   // Kernels store some wrong bits.
  bool loses_peer_copies = false;  // With peer access on, copies from other GPUs deliver zeros.
  uint64_t throttle_reasons = 0;   // As NVML reports them.
};
void SetDefects(int gpu, const Defects& defects);

// Returns the violations so far, forgets them, and clears sticky errors.
std::vector<std::string> TakeViolations();

bool PrimaryContextActive(int gpu);
// An opaque identity of the calling thread's current CUDA context; null if there is none.
const void* CurrentContext();
// Makes a new non-primary context current, as cuCtxCreate does. PopContext() undoes it.
void PushNewContext(int gpu);
void PopContext();

// Allocations, streams, events and pools that have not been released.
int64_t LiveResources();
// How often the host has waited for the GPU.
int64_t HostWaits();

// Makes the runtime or driver call after the next `skip` fail. A call that releases something still
// releases it.
void InjectFailure(int skip);
// Cancels that, and returns the name of the call that failed; empty if it was never reached.
std::string EndInjection();

struct Counts {
  int64_t warp_instructions = 0;
  int64_t thread_instructions = 0;  // Of lanes that were active, predicated off or not.
  int64_t fmas = 0;                 // f32 and f64, by thread.
  int64_t special_functions = 0;    // ex2, lg2, rcp, sqrt, rsqrt, tanh and float div, by thread.
  int64_t tensor_instructions = 0;  // By warp.
  int64_t float_atomics = 0;
  int64_t local_accesses = 0;
  int64_t global_bytes = 0;  // Lanes that share an address count once.
  int64_t global_bytes_by_16 = 0;
  // 32-byte sectors. Each block counts a sector once as read and once as written.
  int64_t sectors_read = 0, sectors_written = 0;
  int64_t sectors_read_again = 0;
  int64_t shared_wavefronts = 0, ideal_shared_wavefronts = 0;

  Counts& operator+=(const Counts& other);
};

struct LaunchRecord {
  std::string kernel;  // Mangled.
  int gpu = 0;
  int64_t blocks = 0, blocks_run = 0;
  int threads = 0;
  int64_t shared_bytes = 0;
  Counts counts;
  int64_t longest_warp = 0;  // The most instructions that one warp executed.
  // The kernel's PTX, with how many warps executed each instruction.
  std::vector<std::pair<std::string_view, int64_t>> profile;
};

// The mangled names of all kernels in the program, sorted.
std::vector<std::string> LinkedKernels();

// Records each launch that runs from now on, until TakeLaunches().
void RecordLaunches();
std::vector<LaunchRecord> TakeLaunches();

// Runs only the blocks that `keep(kernel, block, blocks)` accepts; null runs all again. What the
// others would have written stays unwritten, so reads are not checked for that meanwhile.
using BlockFilter = std::function<bool(const std::string&, int64_t, int64_t)>;
void SampleBlocks(BlockFilter keep);

}  // namespace keel::sim

#endif  // KEEL_TESTS_SIM_SIM_H_
