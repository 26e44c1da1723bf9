#include <freebench/reference.h>
#include <pybind11/stl.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/DynamicTypes.h>

#include "python/binding/binding.h"

namespace freebench::python {
namespace {

namespace py = pybind11;

py::object object_of(const c10::IValue& value, const c10::Type& type) {
  const c10::Type& held = type.containedTypes().size() == 1 ? *type.containedTypes()[0] : type;
  if (value.isTensor()) return wrap(value.toTensor());
  if (value.isInt() && held.kind() == c10::TypeKind::ScalarTypeType)
    return py::reinterpret_borrow<py::object>(
        reinterpret_cast<PyObject*>(torch::getTHPDtype(value.toScalarType())));
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isDouble()) return py::float_(value.toDouble());
  if (value.isString()) return py::str(value.toStringRef());
  if (value.isDevice()) return py::reinterpret_steal<py::object>(THPDevice_New(value.toDevice()));
  if (value.isNone()) return py::none();
  if (!value.isList()) throw py::type_error("a reference cannot be given a " + value.tagKind());
  py::list items;
  for (const c10::IValue& item : value.toListRef()) items.append(object_of(item, held));
  return items;
}

/// Only tensors are compared.
c10::IValue result_of(py::handle object) {
  if (py::isinstance<py::int_>(object) || py::isinstance<py::float_>(object)) return 0;
  if (!py::isinstance<py::list>(object) && !py::isinstance<py::tuple>(object)) return unwrap(object);
  std::vector<at::Tensor> tensors;
  for (const py::handle item : object) tensors.push_back(unwrap(item));
  return tensors;
}

std::vector<c10::IValue> call_reference(const py::function& function, const ReferenceCall& call) {
  const py::gil_scoped_acquire lock;
  py::list arguments;
  py::dict keywords;
  for (std::size_t i = 0; i < call.arguments.size(); ++i) {
    const c10::Argument& argument = call.schema.arguments()[i];
    const py::object value = object_of(call.arguments[i], *argument.real_type());
    argument.kwarg_only() ? void(keywords[argument.name().c_str()] = value) : arguments.append(value);
  }
  const py::object returned = function(*arguments, **keywords);
  if (call.schema.returns().empty()) return {};
  if (call.schema.returns().size() == 1 || !py::isinstance<py::tuple>(returned)) return {result_of(returned)};
  std::vector<c10::IValue> results;
  for (const py::handle item : returned) results.push_back(result_of(item));
  return results;
}

}  // namespace

void bind_references(py::module_& module) {
  module.def("register_reference", [](const std::string& op, const std::optional<py::function>& function) {
    if (!function) return register_reference(op, nullptr);
    register_reference(op, [held = share<py::function>(*function)](const ReferenceCall& call) {
      return call_reference(*held, call);
    });
  });
}

}  // namespace freebench::python
