// The vectorised CPU kernels. Each does one task on the calling thread.

#ifndef KEEL_KERNELS_CORRELATION_CPU_KERNELS_H_
#define KEEL_KERNELS_CORRELATION_CPU_KERNELS_H_

#include <cstdint>

#include "kernels/correlation/internal/problem.h"

namespace keel::internal::correlation {

// Rows of the result that share each load from the other input.
inline constexpr int kTaskRows = 3;
// The widest vector, in elements. That many zeros lie before and after each packed row.
inline constexpr int kRowGap = 16;

// An input widened to accumulators, as [image][y][phase][channel][pitch].
struct Packed {
  template <typename A>
  A* Row(const Problem& p, int image, int y, int phase) const {
    return static_cast<A*>(data) + kRowGap +
           ((int64_t{image} * p.y.size + y) * p.x.phases() + phase) * p.channels * pitch;
  }

  void* data;
  int64_t pitch;
};

// Up to kTaskRows consecutive rows of one phase.
struct RowGroup {
  int image, phase, first;
};

struct CpuKernels {
  // Packs rows [y, y + count) of an image.
  void (*pack)(const Problem&, const Image& from, const Packed& to, int image, int y, int count);
  // Pairs the rows with the `reach`-th row of the second input that they can see.
  // `scratch` holds kTaskRows x phases x patch width x pitch accumulators.
  void (*product)(const Problem&, const Packed& first, const Packed& second, RowGroup rows,
                  int reach, void* scratch);
  // `scratch` holds kTaskRows x (patch width + channels) x pitch accumulators.
  void (*gradient)(const Problem&, const Packed& source, RowGroup rows, int first_channel,
                   int channels, void* scratch);
  // One row of a box sum or of its gradient. `scratch` holds a row of the image and one of the
  // output.
  void (*windows)(const Problem&, WindowPass, const Volume& outer, int image, int u, int v, int row,
                  void* scratch);
};

// For the best instruction set of this machine.
CpuKernels GetCpuKernels(DType dtype);

}  // namespace keel::internal::correlation

#endif  // KEEL_KERNELS_CORRELATION_CPU_KERNELS_H_
