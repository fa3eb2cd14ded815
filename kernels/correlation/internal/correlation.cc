#include "kernels/correlation/correlation.h"

#include <cmath>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "guards/operation.h"
#include "guards/status_macros.h"
#include "kernels/common/layout.h"
#include "kernels/correlation/internal/backends.h"

namespace keel {
namespace internal::correlation {
namespace {

// Coordinates are 32-bit, and a sum of a few of these cannot overflow. Offsets into memory are
// 64-bit.
constexpr int64_t kMaxExtent = 1 << 28;
constexpr int kNarrow = 8;

template <typename... Pieces>
absl::Status Invalid(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(pieces...));
}

absl::StatusOr<Axis> MakeAxis(int64_t size, const CorrelationOptions& o,
                              int64_t HeightWidth::* along, const char* name) {
  const std::tuple<const char*, int64_t, int> values[] = {
      {"kernel_size", o.kernel_size.*along, 1},
      {"patch_size", o.patch_size.*along, 1},
      {"stride", o.stride.*along, 1},
      {"padding", o.padding.*along, 0},
      // A single tap has no spacing.
      {"dilation", o.dilation.*along, o.kernel_size.*along > 1},
      {"dilation_patch", o.dilation_patch.*along, o.patch_size.*along > 1}};
  for (const auto& [option, value, least] : values) {
    if (value < least || value > kMaxExtent)
      return Invalid(option, " is ", value, " in ", name, "; expected ", least, " to ", kMaxExtent,
                     ".");
  }
  const int64_t window = o.dilation.*along * (o.kernel_size.*along - 1) + 1,
                padded = size + 2 * (o.padding.*along);
  if (window > padded && (size > 0 || window > 1)) {
    return Invalid("kernel_size and dilation span ", window, " pixels in ", name,
                   ", but the padded input has ", padded, ".");
  }
  if (const int64_t span = o.patch_size.*along * o.dilation_patch.*along; span > kMaxExtent) {
    return Invalid("patch_size and dilation_patch span ", span, " pixels in ", name,
                   "; expected at most ", kMaxExtent, ".");
  }
  const auto get = [&](const HeightWidth& option) { return static_cast<int>(option.*along); };
  return Axis{.size = static_cast<int>(size),
              .patch = get(o.patch_size),
              .first = -((get(o.patch_size) - 1) / 2),
              .step = get(o.patch_size) > 1 ? get(o.dilation_patch) : 1,
              .outputs = static_cast<int>((padded - window + get(o.stride)) / get(o.stride)),
              .kernel = get(o.kernel_size),
              .stride = get(o.stride),
              .padding = get(o.padding),
              .dilation = std::max(get(o.dilation), 1)};
}

// A problem without its tensors, and the shape of its volume.
struct Geometry {
  Problem problem;
  Dims volume_shape;
  bool stereo = false;
};

absl::StatusOr<Geometry> GeometryOf(const Dims& shape, const CorrelationOptions& options) {
  if (shape.size() != 4 || std::ranges::min(shape) < 0 || std::ranges::max(shape) > kMaxExtent) {
    return Invalid("the inputs have shape ", ToString(shape),
                   "; expected [B, C, H, W], each at most ", kMaxExtent, ".");
  }
  if (!std::isfinite(options.scale))
    return Invalid("scale is ", options.scale, "; expected a finite number.");
  Problem p{.images = static_cast<int>(shape[0]),
            .channels = static_cast<int>(shape[1]),
            .scale = options.scale};
  KEEL_ASSIGN_OR_RETURN(p.y, MakeAxis(shape[2], options, &HeightWidth::height, "height"));
  KEEL_ASSIGN_OR_RETURN(p.x, MakeAxis(shape[3], options, &HeightWidth::width, "width"));
  return Geometry{p, {p.images, p.y.patch, p.x.patch, p.y.outputs, p.x.outputs}};
}

absl::StatusOr<Geometry> GeometryOf(const Dims& shape, const StereoOptions& options) {
  if (options.max_disparity < 1 || options.max_disparity > kMaxExtent) {
    return Invalid("max_disparity is ", options.max_disparity, "; expected 1 to ", kMaxExtent, ".");
  }
  KEEL_ASSIGN_OR_RETURN(
      Geometry geometry,
      GeometryOf(shape, CorrelationOptions{.patch_size = {1, options.max_disparity}}));
  Problem& p = geometry.problem;
  if (options.groups < 1 || p.channels == 0 || p.channels % options.groups != 0 ||
      p.images * options.groups > kMaxExtent) {
    return Invalid("groups is ", options.groups, "; expected a divisor of the ", p.channels,
                   " channels.");
  }
  p.groups = static_cast<int>(options.groups);
  p.images *= p.groups;
  p.channels /= p.groups;
  p.scale = 1.0 / p.channels;
  p.x.first = 1 - p.x.patch;
  geometry.volume_shape[1] = p.groups;
  geometry.stereo = true;
  return geometry;
}

Image AsImage(const TensorView& view, const Problem& p) {
  const Dims& s = view.strides;
  return {view.data, s[0], s[1] * p.channels, s[1], s[2 + p.transposed], s[3 - p.transposed]};
}

Volume AsVolume(const TensorView& view, bool stereo, bool transposed = false) {
  const Dims& s = view.strides;
  Volume volume{view.data, s[0], 0, s[1], s[2], s[3], s[4]};
  // Offsets rise with the patch index, and so disparities fall.
  if (stereo)
    volume = {
        view.Slice(2, view.shape[2] - 1, view.shape[2]).data, s[0], s[1], 0, -s[2], s[3], s[4]};
  if (transposed) {
    std::swap(volume.u, volume.v);
    std::swap(volume.y, volume.x);
  }
  return volume;
}

template <typename Options>
absl::StatusOr<Geometry> Prepare(const Operation& op, const CorrelationInputs& in,
                                 const Argument& volume, const Options& options) {
  KEEL_RETURN_IF_ERROR(op.Expect({"input1", in.input1}, kFloatTypes, {-1, -1, -1, -1}));
  KEEL_RETURN_IF_ERROR(op.Expect({"input2", in.input2}, {in.input1.dtype}, in.input1.shape));
  absl::StatusOr<Geometry> geometry = GeometryOf(in.input1.shape, options);
  KEEL_RETURN_IF_ERROR(op.Annotate(geometry.status()));
  KEEL_RETURN_IF_ERROR(op.Expect(volume, {in.input1.dtype}, geometry->volume_shape));
  Problem& p = geometry->problem;
  p.dtype = in.input1.dtype;
  p.scale_f32 = static_cast<float>(p.scale);
  if (p.dtype != DType::kF64 && !std::isfinite(p.scale_f32))
    return op.Invalid("scale is ", p.scale, "; expected a number that is finite in f32.");
  // Kernels run along x, and pad its rows to whole vectors.
  p.transposed = p.x.Length() < kNarrow && p.y.Length() >= kNarrow * p.x.Length();
  if (p.transposed) std::swap(p.x, p.y);
  p.input1 = AsImage(in.input1, p);
  p.input2 = AsImage(in.input2, p);
  p.volume = AsVolume(volume.view, geometry->stereo, p.transposed);
  return geometry;
}

// Points `p.volume` at workspace for the wide product, and returns the caller's volume.
absl::StatusOr<Volume> InterposeProduct(Operation& op, Problem& p) {
  KEEL_ASSIGN_OR_RETURN(
      const TensorView product,
      op.Scratch(AccumulatorOf(p.dtype), {p.images, p.y.patch, p.x.patch, p.y.size, p.x.size}));
  return std::exchange(p.volume, AsVolume(product, false));
}

template <typename Options>
absl::Status Forward(Context& context, const char* name, const CorrelationInputs& in,
                     const TensorView& output, const Options& options) {
  Operation op(context, name);
  KEEL_RETURN_IF_ERROR(
      op.Check({{"input1", in.input1}, {"input2", in.input2}}, {{"output", output}}));
  KEEL_ASSIGN_OR_RETURN(Geometry geometry, Prepare(op, in, {"output", output}, options));
  if (in.input1.size() == 0) return FillWithZeros(op, output);
  Problem& p = geometry.problem;
  if (!p.y.windowed() && !p.x.windowed())
    return Dispatch(op, [&](auto backend) { return Product(backend, op, p); });
  KEEL_ASSIGN_OR_RETURN(const Volume outer, InterposeProduct(op, p));
  p.wide_volume = true;
  KEEL_RETURN_IF_ERROR(Dispatch(op, [&](auto backend) { return Product(backend, op, p); }));
  return Dispatch(op,
                  [&](auto backend) { return Windows(backend, op, p, WindowPass::kSum, outer); });
}

template <typename Options>
absl::Status Backward(Context& context, const char* name, const CorrelationInputs& in,
                      const TensorView& grad_output, const CorrelationGradients& out,
                      const Options& options) {
  Operation op(context, name);
  const Argument targets[] = {{"grad_input1", out.grad_input1}, {"grad_input2", out.grad_input2}};
  KEEL_RETURN_IF_ERROR(
      op.Check({{"input1", in.input1}, {"input2", in.input2}, {"grad_output", grad_output}},
               {targets[0], targets[1]}));
  KEEL_ASSIGN_OR_RETURN(Geometry geometry, Prepare(op, in, {"grad_output", grad_output}, options));
  Problem& p = geometry.problem;
  for (const Argument& target : targets)
    KEEL_RETURN_IF_ERROR(op.ExpectIfGiven(target, {p.dtype}, in.input1.shape));
  if (in.input1.size() == 0) return absl::OkStatus();
  if (p.y.windowed() || p.x.windowed()) {
    KEEL_ASSIGN_OR_RETURN(const Volume outer, InterposeProduct(op, p));
    KEEL_RETURN_IF_ERROR(Dispatch(
        op, [&](auto backend) { return Windows(backend, op, p, WindowPass::kSpread, outer); }));
    // Rounding those sums to 16 bits would round twice, so the rest runs wide too.
    p.dtype = AccumulatorOf(p.dtype);
  }
  const bool widened = p.dtype != in.input1.dtype;
  for (const bool second : {false, true}) {
    const TensorView& target = targets[second].view;
    if (!target.present()) continue;
    TensorView source = second ? in.input1 : in.input2, result = target;
    if (widened) {
      KEEL_ASSIGN_OR_RETURN(source, DenseInput(op, source, p.dtype));
      KEEL_ASSIGN_OR_RETURN(result, DenseOutput(op, target, p.dtype));
    }
    p.second = second;
    (second ? p.input1 : p.input2) = AsImage(source, p);
    p.gradient = AsImage(result, p);
    KEEL_RETURN_IF_ERROR(Dispatch(op, [&](auto backend) { return Gradient(backend, op, p); }));
    KEEL_RETURN_IF_ERROR(Convert(op, target, result));
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace internal::correlation

using internal::correlation::Backward;
using internal::correlation::Forward;

absl::StatusOr<Dims> CorrelationShape(const Dims& input_shape, const CorrelationOptions& options) {
  KEEL_ASSIGN_OR_RETURN(const auto geometry,
                        internal::correlation::GeometryOf(input_shape, options));
  return geometry.volume_shape;
}

absl::StatusOr<Dims> StereoCorrelationShape(const Dims& input_shape, const StereoOptions& options) {
  KEEL_ASSIGN_OR_RETURN(const auto geometry,
                        internal::correlation::GeometryOf(input_shape, options));
  return geometry.volume_shape;
}

absl::Status Correlation(Context& context, const CorrelationInputs& inputs,
                         const TensorView& output, const CorrelationOptions& options) {
  return Forward(context, "correlation", inputs, output, options);
}

absl::Status CorrelationBackward(Context& context, const CorrelationInputs& inputs,
                                 const TensorView& grad_output,
                                 const CorrelationGradients& gradients,
                                 const CorrelationOptions& options) {
  return Backward(context, "correlation_backward", inputs, grad_output, gradients, options);
}

absl::Status StereoCorrelation(Context& context, const CorrelationInputs& inputs,
                               const TensorView& output, const StereoOptions& options) {
  return Forward(context, "stereo_correlation", inputs, output, options);
}

absl::Status StereoCorrelationBackward(Context& context, const CorrelationInputs& inputs,
                                       const TensorView& grad_output,
                                       const CorrelationGradients& gradients,
                                       const StereoOptions& options) {
  return Backward(context, "stereo_correlation_backward", inputs, grad_output, gradients, options);
}

}  // namespace keel
