// The shape of a kernel launch, and the properties of a GPU that decide it.

#ifndef KEEL_GUARDS_LAUNCH_CONFIG_H_
#define KEEL_GUARDS_LAUNCH_CONFIG_H_

#include <cstdint>

namespace keel {

// Grids and blocks have one dimension, because only the first reaches 2^31. A launch of no blocks
// does nothing.
struct LaunchConfig {
  int64_t blocks = 1;
  int threads = 256;
  int64_t shared_bytes = 0;  // Dynamic shared memory. More than 48 KiB needs nothing further.
};

struct GpuLimits {
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;
  int architecture = 0;  // 90 for compute capability 9.0.
};

}  // namespace keel

#endif  // KEEL_GUARDS_LAUNCH_CONFIG_H_
