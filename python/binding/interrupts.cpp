// See Note [Interrupts are the program's].
#include <torch/csrc/Exceptions.h>

#include "binding.h"

namespace freebench::python {
namespace {

namespace py = pybind11;

/// Never released: the interpreter may be gone by then.
PyObject* is_interrupt = nullptr;

std::exception_ptr as_interrupt(const std::exception& error) {
  const auto* torchs = dynamic_cast<const python_error*>(&error);
  const auto* pybinds = dynamic_cast<const py::error_already_set*>(&error);
  if (torchs == nullptr && pybinds == nullptr) return nullptr;
  const py::gil_scoped_acquire lock;
  if (torchs != nullptr) python_error(*torchs).restore();  // unless it is still this thread's current error
  if (pybinds == nullptr && PyErr_Occurred() == nullptr) return nullptr;
  const py::error_already_set raised = pybinds != nullptr ? *pybinds : py::error_already_set();
  try {
    const bool is_one =
        py::handle(is_interrupt)(raised.value(), raised.trace() ? raised.trace() : py::none()).cast<bool>();
    return is_one ? std::make_exception_ptr(raised) : nullptr;
  } catch (const py::error_already_set&) {  // another has come meanwhile
    return std::current_exception();
  }
}

}  // namespace

void bind_interrupts(py::module_& module) {
  module.def("set_interrupt_test", [](py::function test) {
    is_interrupt = test.release().ptr();
    set_interrupt_test(as_interrupt);
  });
}

}  // namespace freebench::python
