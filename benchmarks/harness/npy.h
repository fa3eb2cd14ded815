// Reads NumPy's .npy files: format versions 1 to 3, either order, either byte order, and booleans,
// integers and floats of any width.

#ifndef KEEL_BENCHMARKS_HARNESS_NPY_H_
#define KEEL_BENCHMARKS_HARNESS_NPY_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "benchmarks/harness/array.h"

namespace keel::benchmarks {

enum class ReadAs : uint8_t {
  kReals,     // f16 and f32 stay so. Wider floats become f64, and integers f32.
  kIntegers,  // Floats must be whole numbers.
};

absl::StatusOr<Array> ParseNpy(std::string_view bytes, ReadAs as);

// Errors start with the path.
absl::StatusOr<Array> ReadNpy(const std::string& path, ReadAs as);

}  // namespace keel::benchmarks

#endif  // KEEL_BENCHMARKS_HARNESS_NPY_H_
