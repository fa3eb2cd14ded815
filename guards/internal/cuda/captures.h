// Calls to CUDA that must not spoil a graph that is being captured.

#ifndef KEEL_GUARDS_INTERNAL_CUDA_CAPTURES_H_
#define KEEL_GUARDS_INTERNAL_CUDA_CAPTURES_H_

#include <cuda_runtime_api.h>

namespace keel::internal {

// While any stream is being captured, CUDA forbids allocations and queries on all the others too,
// and spoils the capture if one is made. This lifts that for the calling thread. The GPU must be
// current.
class OutsideCaptures {
 public:
  OutsideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCaptures(const OutsideCaptures&) = delete;
  OutsideCaptures& operator=(const OutsideCaptures&) = delete;
  ~OutsideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace keel::internal

#endif  // KEEL_GUARDS_INTERNAL_CUDA_CAPTURES_H_
