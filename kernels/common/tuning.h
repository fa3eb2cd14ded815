// Each family keeps its launch sizes in a plain struct, with a table of them by architecture.

#ifndef KEEL_KERNELS_COMMON_TUNING_H_
#define KEEL_KERNELS_COMMON_TUNING_H_

#include <cstddef>

#include "guards/launch_config.h"

namespace keel::internal {

// While it lives, one field has another value on this thread. `//benchmarks:compare --sweep` uses
// it.
template <typename Tuning>
class TuningTrial {
 public:
  TuningTrial(int Tuning::* field, int value) : field_(field), value_(value) { current = this; }
  TuningTrial(const TuningTrial&) = delete;
  TuningTrial& operator=(const TuningTrial&) = delete;
  ~TuningTrial() { current = nullptr; }

  static Tuning Applied(Tuning tuning) {
    if (current != nullptr) tuning.*current->field_ = current->value_;
    return tuning;
  }

 private:
  static inline thread_local const TuningTrial* current = nullptr;

  int Tuning::* field_;
  int value_;
};

// The first entry whose `architecture` the GPU has reached. The last serves all older ones.
template <typename Tuning, size_t kSize>
Tuning TuningFor(const GpuLimits& gpu, const Tuning (&table)[kSize]) {
  size_t i = 0;
  while (i + 1 < kSize && table[i].architecture > gpu.architecture) ++i;
  return TuningTrial<Tuning>::Applied(table[i]);
}

}  // namespace keel::internal

#endif  // KEEL_KERNELS_COMMON_TUNING_H_
