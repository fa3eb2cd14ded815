#include "guards/tensor_view.h"

#include <algorithm>
#include <cstdlib>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace keel {
namespace {

constexpr int64_t kNoPitch = std::numeric_limits<int64_t>::max();

struct ByteRange {
  int64_t begin, size;
};

// The bytes that `view` spans, leaving out axes that step by whole multiples of `pitch`.
ByteRange Span(const TensorView& view, int64_t pitch) {
  const int64_t element = SizeOf(view.dtype);
  ByteRange range{reinterpret_cast<int64_t>(view.data), element};
  for (int i = 0; i < view.rank(); ++i) {
    if (view.shape[i] == 1 || view.strides[i] * element % pitch == 0) continue;
    const int64_t reach = (view.shape[i] - 1) * view.strides[i] * element;
    range.begin += std::min<int64_t>(reach, 0);
    range.size += std::abs(reach);
  }
  return range;
}

TensorView Refused(TensorView view) {
  view.shape = {-1};
  view.strides = {1};
  return view;
}

}  // namespace

std::string ToString(const Dims& dims) { return absl::StrCat("[", absl::StrJoin(dims, ", "), "]"); }

Dims DenseStrides(const Dims& shape) {
  Dims strides(shape.size());
  uint64_t stride = 1;  // Unsigned: an absurd shape is refused later, and must not overflow here.
  for (size_t i = shape.size(); i-- > 0;) {
    strides[i] = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(shape[i], 1);
  }
  return strides;
}

int64_t DenseBytes(DType dtype, const Dims& shape) {
  int64_t bytes = SizeOf(dtype);
  for (int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(bytes, extent, &bytes)) return -1;
  }
  return bytes;
}

int64_t TensorView::size() const {
  return present() ? std::max<int64_t>(DenseBytes(DType::kU8, shape), 0) : 0;
}

bool TensorView::dense() const {
  if (size() == 0) return true;
  int64_t expected = 1;
  for (int i = rank(); i-- > 0;) {
    if (shape[i] != 1 && strides[i] != expected) return false;
    expected *= shape[i];
  }
  return true;
}

TensorView TensorView::Slice(int axis, int64_t begin, int64_t end, int64_t step) const {
  if (axis < 0 || axis >= rank() || begin < 0 || begin > end || end > shape[axis] || step < 1) {
    return Refused(*this);
  }
  TensorView result = *this;
  if (data != nullptr) result.data = as<char>() + begin * strides[axis] * SizeOf(dtype);
  result.shape[axis] = (end - begin + step - 1) / step;
  result.strides[axis] *= step;
  return result;
}

TensorView TensorView::Permute(const Dims& order) const {
  if (order.size() != shape.size()) return Refused(*this);
  TensorView result = *this;
  for (int i = 0; i < rank(); ++i) {
    if (std::count(order.begin(), order.end(), i) != 1) return Refused(*this);
  }
  for (int i = 0; i < rank(); ++i) {
    result.shape[i] = shape[order[i]];
    result.strides[i] = strides[order[i]];
  }
  return result;
}

bool MayOverlapItself(const TensorView& view) {
  if (view.dense()) return false;
  absl::InlinedVector<std::pair<int64_t, int64_t>, 6> axes;
  for (int i = 0; i < view.rank(); ++i) {
    if (view.shape[i] > 1) axes.emplace_back(std::abs(view.strides[i]), view.shape[i]);
  }
  std::sort(axes.begin(), axes.end());
  int64_t covered = 1;
  for (const auto& [stride, extent] : axes) {
    if (stride < covered) return true;
    covered += stride * (extent - 1);
  }
  return false;
}

bool MayOverlap(const TensorView& a, const TensorView& b) {
  if (a.size() == 0 || b.size() == 0) return false;
  const ByteRange whole_a = Span(a, kNoPitch), whole_b = Span(b, kNoPitch);
  if (whole_a.begin + whole_a.size <= whole_b.begin ||
      whole_b.begin + whole_b.size <= whole_a.begin) {
    return false;
  }
  // Slices of one tensor interleave without touching if they are apart modulo one of its strides.
  for (int64_t stride : a.strides) {
    const int64_t pitch = std::abs(stride) * SizeOf(a.dtype);
    if (pitch == 0) continue;
    const ByteRange in_a = Span(a, pitch), in_b = Span(b, pitch);
    const int64_t gap = ((in_b.begin - in_a.begin) % pitch + pitch) % pitch;
    if (gap >= in_a.size && gap + in_b.size <= pitch) return false;
  }
  return true;
}

}  // namespace keel
