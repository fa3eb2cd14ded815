// Tensors cross as DLPack. Nothing depends on PyTorch's C++ interface, so one build serves its many
// versions.

#ifndef KEEL_PYTHON_BINDING_TENSOR_H_
#define KEEL_PYTHON_BINDING_TENSOR_H_

#include <nanobind/nanobind.h>

#include "guards/dlpack.h"
#include "guards/tensor_view.h"

namespace keel::python {

namespace nb = nanobind;

// An argument that is a torch.Tensor, or None for an absent one. The caller keeps it alive.
struct Tensor {
  nb::handle object;
};

// Raises, with that name, if Keel cannot read the tensor.
TensorView View(const char* name, Tensor tensor);
#define KEEL_VIEW(tensor) ::keel::python::View(#tensor, tensor)

// True only for an exact torch.Tensor whose memory holds its values. It then describes it.
bool SurelyPlain(nb::handle object, DLTensor& described);

// A one-dimensional torch.Tensor over a dense view, without a copy. None for an absent view.
nb::object Borrow(const TensorView& view);

// The same for a matrix with positive strides, with its shape.
nb::object BorrowMatrix(const TensorView& view);

// An optional tensor argument.
inline auto Optional(const char* name) { return nb::arg(name).none() = nb::none(); }

}  // namespace keel::python

template <>
struct nanobind::detail::type_caster<keel::python::Tensor> {
  NB_TYPE_CASTER(keel::python::Tensor, const_name("torch.Tensor"))

  bool from_python(handle source, uint8_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    value.object = source;
    return true;
  }
};

#endif  // KEEL_PYTHON_BINDING_TENSOR_H_
