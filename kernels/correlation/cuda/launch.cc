// Chooses the kernels, and launches those with a thread per element.

#include "kernels/correlation/cuda/launch.h"

#include <cstdint>

#include "guards/status_macros.h"
#include "kernels/correlation/internal/backends.h"

namespace keel::internal::correlation {
namespace {

LaunchConfig PerElement(int64_t elements) {
  return {CeilDiv(elements, kElementThreads), kElementThreads};
}

LaunchConfig PerVolumeElement(const Problem& p, int height, int width) {
  return PerElement(int64_t{p.images} * p.y.patch * p.x.patch * height * width);
}

// It is the code that counts, not the GPU: an sm_90 may be running PTX made for sm_75.
absl::StatusOr<bool> HasTensorKernels(Operation& op, const Problem& p) {
  if (p.dtype == DType::kF64) return false;
  KEEL_ASSIGN_OR_RETURN(const int architecture, op.Architecture(GetPackKernel(p.dtype)));
  return architecture >= 80;
}

// A register tile adds its channels one by one, so many of them are summed in blocks.
absl::Status DeepProduct(Operation& op, const Problem& p) {
  const int parts = CeilDiv(p.channels, kChannelsInSum);
  KEEL_ASSIGN_OR_RETURN(
      const TensorView sums,
      op.Scratch(DType::kF32, {parts, p.images, p.y.patch, p.x.patch, p.y.size, p.x.size}));
  const Dims& s = sums.strides;
  for (int i = 0; i < parts; ++i) {
    Problem part = p;
    part.channels = std::min(kChannelsInSum, p.channels - i * kChannelsInSum);
    for (Image* image : {&part.input1, &part.input2})
      image->data = static_cast<float*>(image->data) + i * kChannelsInSum * image->channel;
    part.volume = {sums.as<float>() + i * s[0], s[1] * p.groups, s[1], s[2], s[3], s[4], s[5]};
    KEEL_RETURN_IF_ERROR(LaunchRegisterProduct(op, part));
  }
  return op.Launch(GetAddPartsKernel(), PerElement(s[0]), p, sums.as<float>(), parts, s[0]);
}

}  // namespace

absl::Status Pack(Operation& op, const Problem& p,
                  std::initializer_list<std::pair<const Image*, Planes*>> inputs) {
  const int vector = 16 / SizeOf(p.dtype), sector = 2 * vector,
            pitch = RoundUp(p.x.Length(), sector);
  PackPlan plan{.sectors =
                    int64_t{p.images} * p.channels * p.y.size * p.x.phases() * (pitch / sector)};
  int count = 0;
  for (const auto& [image, planes] : inputs) {
    if (p.x.step == 1 && image->x == 1 && reinterpret_cast<uintptr_t>(image->data) % 16 == 0 &&
        (image->batch | image->channel | image->y | p.x.size) % vector == 0) {
      planes->image = *image;
      continue;
    }
    KEEL_ASSIGN_OR_RETURN(const TensorView packed,
                          op.Scratch(p.dtype, {p.images / p.groups, p.groups, p.channels, p.y.size,
                                               p.x.phases(), pitch}));
    const Dims& s = packed.strides;
    planes->image = {packed.data, s[0], s[1], s[2], s[3], s[4]};
    plan.from[count] = *image;
    plan.to[count++] = *planes;
  }
  return op.Launch(GetPackKernel(p.dtype), PerElement(count * plan.sectors), p, plan);
}

absl::Status Product(OnCuda, Operation& op, const Problem& p) {
  if (p.dtype == DType::kF32 && p.channels > kMostChannelsInOneSum) return DeepProduct(op, p);
  if (p.dtype == DType::kF32) return LaunchRegisterProduct(op, p);
  KEEL_ASSIGN_OR_RETURN(const bool tensor, HasTensorKernels(op, p));
  if (tensor) return LaunchTensorProduct(op, p);
  return op.Launch(GetExactProductKernel(p.dtype), PerVolumeElement(p, p.y.size, p.x.size), p);
}

absl::Status Gradient(OnCuda, Operation& op, const Problem& p) {
  if (p.dtype == DType::kF32) return LaunchRegisterGradient(op, p);
  KEEL_ASSIGN_OR_RETURN(const bool tensor, HasTensorKernels(op, p));
  if (tensor) return LaunchTensorGradient(op, p);
  return op.Launch(GetExactGradientKernel(p.dtype),
                   PerElement(int64_t{p.images} * p.channels * p.y.size * p.x.size), p);
}

absl::Status Windows(OnCuda, Operation& op, const Problem& p, WindowPass pass,
                     const Volume& outer) {
  const bool sum = pass == WindowPass::kSum;
  return op.Launch(GetWindowKernel(p.dtype),
                   PerVolumeElement(p, sum ? p.y.outputs : p.y.size, sum ? p.x.outputs : p.x.size),
                   p, pass, outer);
}

}  // namespace keel::internal::correlation
