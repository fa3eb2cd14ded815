// A tensor's values on the host, before they have a device.

#ifndef KEEL_BENCHMARKS_HARNESS_ARRAY_H_
#define KEEL_BENCHMARKS_HARNESS_ARRAY_H_

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "guards/buffer.h"
#include "guards/context.h"

namespace keel::benchmarks {

// Row-major. One of the two vectors is used, according to the dtype.
struct Array {
  DType dtype = DType::kF32;
  Dims shape;
  std::vector<double> reals;
  std::vector<int64_t> integers;  // Always kI64.
  bool wide = false;    // On a device, reals have the accumulator of the workload's dtype.
  bool shared = false;  // One serves all copies of a workload, as a layer's weight does.
};

// Refuses a user's tensor that would exhaust the memory. The message starts with `whose`.
absl::Status CheckFits(std::string_view whose, const Dims& shape);

// Seeded. Reals are exactly representable in `dtype`.
Array RandomNormal(DType dtype, const Dims& shape, uint64_t seed);
Array RandomBelow(int64_t limit, const Dims& shape, uint64_t seed);

// `copies` of the array, one after another along its first axis, with reals as `real_dtype`.
absl::StatusOr<Buffer> ToDevice(Context& context, const Array& array, DType real_dtype,
                                int64_t copies = 1);

// A dense floating-point tensor's values.
absl::StatusOr<std::vector<double>> FromDevice(Context& context, const TensorView& view);

}  // namespace keel::benchmarks

#endif  // KEEL_BENCHMARKS_HARNESS_ARRAY_H_
