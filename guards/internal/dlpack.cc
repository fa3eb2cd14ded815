#include "guards/dlpack.h"

#include "absl/status/status.h"
#include "absl/strings/str_format.h"

namespace keel {
namespace {

constexpr std::pair<DType, uint8_t> kCodes[] = {{DType::kF16, kDLFloat}, {DType::kBF16, kDLBfloat},
                                                {DType::kF32, kDLFloat}, {DType::kF64, kDLFloat},
                                                {DType::kU8, kDLUInt},   {DType::kI32, kDLInt},
                                                {DType::kI64, kDLInt}};

}  // namespace

absl::StatusOr<TensorView> FromDLPack(const DLTensor& tensor) {
  TensorView view;
  for (const auto& [dtype, code] : kCodes) {
    if (tensor.dtype.code == code && tensor.dtype.bits == 8 * SizeOf(dtype)) view.dtype = dtype;
  }
  if (!view.present() || tensor.dtype.lanes != 1) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "DLPack dtype with code %d, %d bits and %d lanes; expected f16, bf16, f32, f64, uint8, "
        "int32 or int64",
        tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes));
  }
  const DLDeviceType kind = tensor.device.device_type;
  if (kind == kDLCUDA || kind == kDLCUDAManaged) {
    view.device = Device::Cuda(tensor.device.device_id);
  } else if (kind != kDLCPU && kind != kDLCUDAHost) {
    return absl::InvalidArgumentError(
        absl::StrFormat("DLPack device type %d; expected the CPU or CUDA", kind));
  }
  if (tensor.data != nullptr) view.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  view.shape.assign(tensor.shape, tensor.shape + tensor.ndim);
  view.strides = tensor.strides != nullptr ? Dims(tensor.strides, tensor.strides + tensor.ndim)
                                           : DenseStrides(view.shape);
  return view;
}

DLTensor ToDLPack(TensorView& view) {
  DLTensor tensor{.data = view.data,
                  .device = {view.device.is_cuda() ? kDLCUDA : kDLCPU, view.device.ordinal()},
                  .ndim = view.rank(),
                  .shape = view.shape.data(),
                  .strides = view.strides.data()};
  for (const auto& [dtype, code] : kCodes) {
    if (dtype == view.dtype) tensor.dtype = {code, static_cast<uint8_t>(8 * SizeOf(dtype)), 1};
  }
  return tensor;
}

}  // namespace keel
