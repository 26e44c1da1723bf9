// Tensors between Python and C++, apart from the rest because torch's header for it is slow to compile.
#pragma once

#include <ATen/core/Tensor.h>
#include <pybind11/pybind11.h>

namespace freebench::python {

pybind11::object wrap(const at::Tensor& tensor);

/// Undefined for None. Throws pybind11::type_error for anything else but a tensor.
at::Tensor unwrap(pybind11::handle object);

}  // namespace freebench::python
