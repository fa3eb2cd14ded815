// Launch shapes for cross-entropy. They follow from byte and instruction counts, and from the
// limits that the GPU reports; none has been timed on hardware.

#ifndef KEEL_KERNELS_CROSS_ENTROPY_CUDA_TUNING_H_
#define KEEL_KERNELS_CROSS_ENTROPY_CUDA_TUNING_H_

#include "kernels/common/tuning.h"

namespace keel::internal::cross_entropy {

struct Tuning {
  int architecture;

  // Up to here a thread takes a whole row.
  int tile_max_classes = 64;
  // A tile shrinks, down to two warps, to leave room for several blocks on a multiprocessor.
  // The largest leaves room for two on an H100.
  int tile_bytes = 32 << 10;
  int tile_max_bytes = 108 << 10;

  // A row gets the fewest threads that finish it in this many batches, so that the work per row is
  // spread over many elements. Four batches are also what can stay on chip for the gradient.
  int batches = 4;
  // Without a gradient nothing is kept, and more, smaller blocks hide each other's reductions.
  int forward_max_threads = 256;
  // The block for groups of a warp or less.
  int small_group_block = 128;

  // Rows are widened, then split, until a multiprocessor has this many threads. They keep 30 KB
  // in flight, twice what an H100 needs to cover its memory latency.
  int threads_per_multiprocessor = 480;
  int split_threads = 256;

  // Rows for each block of the kernels that read only labels.
  int rows_per_label_block = 8192;
  // Up to this many rows, each block of the row kernel sums the mean's denominator for itself, and
  // the last to finish sums the loss.
  int small_batch_rows = 1024;
  int small_batch_row_bytes = 128 << 10;  // What its smaller blocks keep on chip.
};

// Older GPUs have half the bandwidth for each multiprocessor, or less.
inline constexpr Tuning kTunings[] = {{.architecture = 80},
                                      {.architecture = 75, .threads_per_multiprocessor = 240}};

}  // namespace keel::internal::cross_entropy

#endif  // KEEL_KERNELS_CROSS_ENTROPY_CUDA_TUNING_H_
