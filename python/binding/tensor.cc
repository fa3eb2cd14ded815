#include "python/binding/tensor.h"

#include <nanobind/stl/string.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "python/binding/module.h"

namespace keel::python {
namespace {

// These live as long as the process.
nb::handle tensor_type, is_neg, to_dlpack, from_dlpack;
// It fills in a DLTensor without making a capsule. Older versions of PyTorch lack it.
const DLPackExchangeAPI* exchange = nullptr;

[[noreturn]] void Refuse(const char* name, const char* verb, nb::handle what,
                         const char* expected) {
  throw nb::type_error(
      absl::StrCat(name, verb, nb::str(what).c_str(), "; expected ", expected, ".").c_str());
}

}  // namespace

// Whatever has no memory of its own on the CPU or a GPU cannot be described, or has none to show.
bool SurelyPlain(nb::handle object, DLTensor& described) {
  if (exchange == nullptr || !object.type().is(tensor_type)) return false;
  if (exchange->dltensor_from_py_object_no_sync(object.ptr(), &described) != 0) {
    PyErr_Clear();
    return false;
  }
  const DLDeviceType device = described.device.device_type;
  return described.data != nullptr && (device == kDLCPU || device == kDLCUDA) &&
         is_neg(object).is(Py_False);
}

TensorView View(const char* name, Tensor tensor) {
  PyObject* object = tensor.object.ptr();
  if (tensor.object.is_none()) return {};
  if (PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(tensor_type.ptr())) == 0)
    Refuse(name, " is a ", nb::type_name(tensor.object.type()), "a tensor");
  DLTensor described;
  nb::object capsule;
  if (exchange == nullptr) {
    capsule = to_dlpack(tensor.object);
    described =
        static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"))->dl_tensor;
  } else if (exchange->dltensor_from_py_object_no_sync(object, &described) != 0) {
    throw nb::python_error();
  }
  absl::StatusOr<TensorView> view = FromDLPack(described);
  if (view.ok()) return *std::move(view);
  if (described.device.device_type != kDLCPU && described.device.device_type != kDLCUDA)
    Refuse(name, " is on ", tensor.object.attr("device"), "cpu or cuda");
  Refuse(name, " has dtype ", tensor.object.attr("dtype"),
         "float16, bfloat16, float32 or float64, or for labels and indices an integer type");
}

nb::object Borrow(const TensorView& view) {
  if (!view.present()) return nb::none();
  // Its deleter needs no GIL, since a collective's thread may be the last to hold it.
  struct Flat {
    DLManagedTensor managed;
    int64_t size, stride = 1;
  };
  constexpr uint8_t kCodes[] = {kDLUInt,  kDLFloat, kDLBfloat, kDLFloat,
                                kDLFloat, kDLUInt,  kDLInt,    kDLInt};
  // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): the device is set below.
  auto* flat = new Flat{.size = view.size()};
  const bool cuda = view.device.is_cuda();
  flat->managed = {
      .dl_tensor = {.data = view.data,
                    .device = {cuda ? kDLCUDA : kDLCPU, cuda ? view.device.ordinal() : 0},
                    .ndim = 1,
                    .dtype = {kCodes[static_cast<int>(view.dtype)],
                              static_cast<uint8_t>(8 * SizeOf(view.dtype)), 1},
                    .shape = &flat->size,
                    .strides = &flat->stride},
      .manager_ctx = flat,
      .deleter = [](DLManagedTensor* self) { delete static_cast<Flat*>(self->manager_ctx); }};
  return from_dlpack(nb::steal(PyCapsule_New(&flat->managed, "dltensor", nullptr)));
}

nb::object BorrowMatrix(const TensorView& view) {
  const Dims &shape = view.shape, &strides = view.strides;
  const int64_t span = (shape[0] - 1) * strides[0] + (shape[1] - 1) * strides[1] + 1;
  return Borrow({view.data, view.dtype, {span}, view.device})
      .attr("as_strided")(nb::make_tuple(shape[0], shape[1]),
                          nb::make_tuple(strides[0], strides[1]));
}

void BindTensors(nb::module_& module) {
  module.def(
      "surely_plain",
      [](const nb::tuple& tensors) {
        DLTensor described;
        return std::all_of(tensors.begin(), tensors.end(),
                           [&](nb::handle x) { return x.is_none() || SurelyPlain(x, described); });
      },
      nb::arg("tensors"), "True only if each is None, or a tensor whose memory holds its values.");
  const nb::module_ dlpack = nb::module_::import_("torch.utils.dlpack");
  tensor_type = nb::object(nb::module_::import_("torch").attr("Tensor")).release();
  is_neg = nb::object(tensor_type.attr("is_neg")).release();
  to_dlpack = nb::object(dlpack.attr("to_dlpack")).release();
  from_dlpack = nb::object(dlpack.attr("from_dlpack")).release();
  const nb::object capsule = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return;
  const auto* api =
      static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (api->header.version.major == DLPACK_MAJOR_VERSION) exchange = api;
}

}  // namespace keel::python
