// Tiles in shared memory, and the pipeline that keeps them coming.

#ifndef KEEL_KERNELS_COMMON_CUDA_TILE_CUH_
#define KEEL_KERNELS_COMMON_CUDA_TILE_CUH_

#include "kernels/common/cuda/ptx.cuh"

namespace keel::internal {

// Rows 16 bytes further apart than their length start in different banks, eight at a time.
template <typename T>
KEEL_HOST_DEVICE constexpr int TilePitch(int columns) {
  return columns + 16 / static_cast<int>(sizeof(T));
}

// The same for a tile that lanes read or write two accumulators at a time.
KEEL_HOST_DEVICE constexpr int SumsPitch(int columns) { return columns + 8; }

// A block of kThreads starts copying kRows rows of `columns` elements, a multiple of 16 bytes and
// at most kMostColumns. Row r comes from source(pass, r), which is aligned to 16 bytes; `pass`
// counts a thread's rows, and is known at compile time. Elements from valid(r) on are zeros.
template <int kThreads, int kRows, int kMostColumns, typename T, typename Source,
          typename Valid = std::nullptr_t>
__device__ __forceinline__ void LoadTile(T* tile, int pitch, int columns, Source source,
                                         Valid valid = {}) {
  // Eight neighbouring lanes copy 128 bytes of a row, which covers the banks once.
  constexpr int kVector = 16 / sizeof(T), kRowsAtOnce = kThreads / 8, kPasses = kRows / kRowsAtOnce;
  static_assert(kRows % kRowsAtOnce == 0);
  const int first = threadIdx.x % 8 * kVector, row = threadIdx.x / 8;
  if (first >= columns) return;
  const uint32_t to = SharedAddress(tile + row * pitch + first),
                 step = kRowsAtOnce * pitch * sizeof(T);
  const T* from[kPasses];
  KEEL_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) from[pass] = source(pass, pass * kRowsAtOnce + row);
  KEEL_UNROLL
  for (int k = 0; k < kMostColumns; k += 8 * kVector) {
    if (k > 0 && first + k >= columns) break;
    KEEL_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if constexpr (std::is_null_pointer_v<Valid>) {
        CopyAsync<16>(to + pass * step + k * sizeof(T), from[pass] + first + k);
      } else {
        const int count = Max(Min(valid(pass * kRowsAtOnce + row) - first - k, kVector), 0);
        CopyAsync<16>(to + pass * step + k * sizeof(T), from[pass] + (count > 0 ? first + k : 0),
                      count * sizeof(T));
      }
    }
  }
}

// The whole block calls use(step, stage) for each step, while fetch(step, stage) starts the copies
// of the next kStages - 1. `stage` is an offset, in multiples of `stage_size`. Copies started
// before this are complete by the first use. A barrier must follow before the stages are reused.
template <int kStages, typename Fetch, typename Use>
__device__ __forceinline__ void Pipeline(int steps, int stage_size, Fetch fetch, Use use) {
  int write = 0;
  const auto advance = [&](int step) {
    if (step < steps) fetch(step, write);
    CommitCopies();
    // The stage to be filled next is the oldest.
    write = write == (kStages - 1) * stage_size ? 0 : write + stage_size;
  };
  // With two stages the first turn only fetches, which keeps a single copy of that code.
  constexpr int kEarly = kStages == 2 ? 0 : kStages - 1;
  KEEL_UNROLL
  for (int step = 0; step < kEarly; ++step) advance(step);
#pragma unroll 1
  for (int step = kEarly + 1 - kStages; step < steps; ++step) {
    const bool started = kEarly > 0 || step >= 0;
    if (started) WaitForCopies<kStages - 2>();
    __syncthreads();
    advance(step + kStages - 1);
    if (started) use(step, write);
  }
}

}  // namespace keel::internal

#endif  // KEEL_KERNELS_COMMON_CUDA_TILE_CUH_
