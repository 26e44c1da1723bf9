#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/PyInterpreter.h>

#include "binding.h"

namespace freebench::python {

namespace py = pybind11;

void under_mode(py::handle mode, const std::function<void()>& work) {
  using Modes = c10::impl::TorchDispatchModeTLS;
  if (Modes::stack_len() > 0) return work();
  {
    const py::gil_scoped_acquire lock;
    Modes::push_non_infra_mode_onto_stack(
        std::make_shared<c10::impl::PyObject_TorchDispatchMode>(mode.inc_ref().ptr(), getPyInterpreter()));
  }
  const auto leave = c10::make_scope_exit([] { Modes::pop_stack(); });
  work();
}

py::object call_watched(const py::object& function, const py::tuple& arguments, const py::dict& keywords) {
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  keys.excluded_ = keys.excluded_.remove(c10::DispatchKey::DeferredInit);
  const c10::impl::ForceDispatchKeyGuard watched(keys);
  return function(*arguments, **keywords);
}

}  // namespace freebench::python
