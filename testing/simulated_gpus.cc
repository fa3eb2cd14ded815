#include "testing/simulated_gpus.h"

#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

namespace keel::sim {
namespace {

void FailOnViolations() {
  // Queued work runs only when something waits for it. Its errors come back as violations.
  int gpus = 0;
  cudaGetDeviceCount(&gpus);
  for (int gpu = 0; gpu < gpus; ++gpu) {
    cudaSetDevice(gpu);
    cudaDeviceSynchronize();
  }
  const std::vector<std::string> violations = TakeViolations();
  if (violations.empty()) return;
  for (const std::string& violation : violations) {
    std::fprintf(stderr, "Violation on a simulated GPU: %s\n", violation.c_str());
  }
  std::fflush(nullptr);
  std::_Exit(EXIT_FAILURE);
}

[[gnu::constructor]] void Install() {
  unsetenv("CUDA_VISIBLE_DEVICES");  // It speaks of the real machine.
  unsetenv("CUDA_DEVICE_ORDER");
  // On a new thread, since the exiting one has already destroyed its thread-local CUDA state.
  std::atexit([] { std::thread(FailOnViolations).join(); });
}

}  // namespace
}  // namespace keel::sim
