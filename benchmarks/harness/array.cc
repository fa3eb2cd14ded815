#include "benchmarks/harness/array.h"

#include <unistd.h>

#include <algorithm>
#include <random>

#include "absl/strings/str_cat.h"
#include "guards/copy.h"
#include "guards/status_macros.h"
#include "kernels/common/scalar.h"

namespace keel::benchmarks {

using internal::RoundTo;
using internal::Widen;
using internal::WithFloat;

absl::Status CheckFits(std::string_view whose, const Dims& shape) {
  // At the peak, checking holds about six copies in f64.
  const int64_t most = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 64;
  if (const int64_t count = DenseBytes(DType::kU8, shape); count >= 0 && count <= most)
    return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      whose, " shape ", ToString(shape),
      " is too large to check in this machine's memory, which allows ", most, " elements."));
}

Array RandomNormal(DType dtype, const Dims& shape, uint64_t seed) {
  Array array{dtype, shape, std::vector<double>(DenseBytes(DType::kU8, shape))};
  std::mt19937 engine(seed);
  std::normal_distribution<float> normal;
  WithFloat(dtype, [&]<typename T>(T) {
    std::ranges::generate(array.reals, [&] { return Widen(RoundTo<T>(normal(engine))); });
  });
  return array;
}

Array RandomBelow(int64_t limit, const Dims& shape, uint64_t seed) {
  Array array{DType::kI64, shape, {}, std::vector<int64_t>(DenseBytes(DType::kU8, shape))};
  std::mt19937_64 engine(seed);
  std::ranges::generate(array.integers, [&] { return engine() % limit; });
  return array;
}

absl::StatusOr<Buffer> ToDevice(Context& context, const Array& array, DType real_dtype,
                                int64_t copies) {
  Dims shape = array.shape;
  if (copies > 1) shape[0] *= copies;
  KEEL_ASSIGN_OR_RETURN(
      Buffer buffer,
      Buffer::Allocate(context.device(), IsFloat(array.dtype) ? real_dtype : array.dtype, shape));
  const auto part = [&](int64_t i) {
    return buffer.view().Slice(0, i * array.shape[0], (i + 1) * array.shape[0]);
  };
  const TensorView first = copies > 1 ? part(0) : buffer.view();
  KEEL_RETURN_IF_ERROR(!IsFloat(array.dtype) ? Upload(context, first, array.integers.data())
                                             : WithFloat(real_dtype, [&]<typename T>(T) {
                                                 std::vector<T> values(array.reals.size());
                                                 std::ranges::transform(array.reals, values.begin(),
                                                                        [](double value) {
                                                                          return RoundTo<T>(value);
                                                                        });
                                                 return Upload(context, first, values.data());
                                               }));
  for (int64_t i = 1; i < copies; ++i) KEEL_RETURN_IF_ERROR(Copy(context, part(i), context, first));
  return buffer;
}

absl::StatusOr<std::vector<double>> FromDevice(Context& context, const TensorView& view) {
  return WithFloat(view.dtype, [&]<typename T>(T) -> absl::StatusOr<std::vector<double>> {
    std::vector<T> values(view.size());
    KEEL_RETURN_IF_ERROR(Download(context, values.data(), view));
    std::vector<double> wide(values.size());
    std::ranges::transform(values, wide.begin(), [](T value) { return Widen(value); });
    return wide;
  });
}

}  // namespace keel::benchmarks
