#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>
#include <freebench/comparison.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "binding.h"
#include "rules/runs.h"

namespace freebench::python {
namespace {

namespace py = pybind11;

c10::IValue value_of(py::handle object) {
  if (object.is_none()) return {};
  if (py::isinstance<py::bool_>(object)) return object.cast<bool>();
  if (py::isinstance<py::int_>(object)) return object.cast<std::int64_t>();
  if (py::isinstance<py::float_>(object)) return object.cast<double>();
  if (py::isinstance<py::str>(object)) return object.cast<std::string>();
  if (py::isinstance<py::list>(object)) {
    c10::impl::GenericList list(c10::AnyType::get());
    for (const py::handle item : object) list.push_back(value_of(item));
    return list;
  }
  if (!py::isinstance<py::dict>(object)) return unwrap(object);
  c10::impl::GenericDict dict(c10::StringType::get(), c10::AnyType::get());
  for (const auto& [key, item] : object.cast<py::dict>())
    dict.insert(key.cast<std::string>(), value_of(item));
  return dict;
}

}  // namespace

void begin_module(Session& session, const std::string& type, const std::string& name, py::handle arguments,
                  py::handle keywords, py::handle parameters, bool is_function) {
  const ModuleCall call{.type = type,
                        .name = name,
                        .arguments = value_of(arguments),
                        .keywords = value_of(keywords),
                        .parameters = value_of(parameters),
                        .is_function = is_function};
  const py::gil_scoped_release unlocked;
  session.begin_module(call);
}

void end_module(Session& session, py::handle outputs) {
  const c10::IValue value = value_of(outputs);
  const py::gil_scoped_release unlocked;
  session.end_module(value);
}

void save(Session& session, const std::string& name, py::handle value, bool with_gradients) {
  const c10::IValue converted = value_of(value);
  const py::gil_scoped_release unlocked;
  session.save(name, converted, with_gradients);
}

void bind_comparison(py::module_& module) {
  py::class_<Difference>(module, "Difference", py::module_local())
      .def_readonly("error", &Difference::error)
      .def_readonly("fails", &Difference::fails)
      .def_readonly("measures", &Difference::measures);
  module.def("compare_tensors", [](py::handle a, py::handle b) { return difference(unwrap(a), unwrap(b)); });
  module.def("compare_statistics",
             [](const std::array<double, 4>& a, const std::array<double, 4>& b, std::int64_t count) {
               return difference(TensorStatistics{a[0], a[1], a[2], a[3]},
                                 TensorStatistics{b[0], b[1], b[2], b[3]}, count);
             });
  py::class_<Divergence>(module, "Divergence", py::module_local())
      .def(py::init())
      .def("judge",
           [](Divergence& divergence, double inputs, double outputs, const std::vector<std::string>& dtypes) {
             return static_cast<int>(divergence.judge(inputs, outputs, dtypes));
           });
  module.def("load_renames", &load_renames);
  module.def("is_jump", &rules::is_jump);
  module.def("is_much_worse", &rules::is_much_worse);
  module.def("is_summing_error", &rules::is_summing_error);
}

}  // namespace freebench::python
