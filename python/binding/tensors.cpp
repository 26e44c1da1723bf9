#include <torch/csrc/autograd/python_variable.h>

#include "binding.h"

namespace freebench::python {

bool is_tensor(pybind11::handle object) { return THPVariable_Check(object.ptr()); }

pybind11::object wrap(const at::Tensor& tensor) {
  PyObject* object = THPVariable_Wrap(tensor);
  if (object == nullptr) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(object);
}

void visit_held_tensors(const std::function<void(const at::Tensor&)>& visit) {
  const pybind11::list objects = pybind11::module_::import("gc").attr("get_objects")();
  for (const pybind11::handle object : objects) {
    if (PyType_IsSubtype(Py_TYPE(object.ptr()), reinterpret_cast<PyTypeObject*>(THPVariableClass)) == 0)
      continue;
    // The list has one reference, and C++ has one while it holds the tensor.
    const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
    if (tensor.defined() && Py_REFCNT(object.ptr()) > (tensor.use_count() > 1 ? 2 : 1)) visit(tensor);
  }
}

at::Tensor unwrap(pybind11::handle object) {
  if (object.is_none()) return {};
  if (!is_tensor(object)) {
    throw pybind11::type_error(std::string("expected a tensor or None, got ") +
                               Py_TYPE(object.ptr())->tp_name);
  }
  return THPVariable_Unpack(object.ptr());
}

}  // namespace freebench::python
