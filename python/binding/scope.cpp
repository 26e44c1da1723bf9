// Which threads and processes a watch takes in.
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "binding.h"
#include "intercept/first_computation.h"
#include "intercept/hook.h"

namespace freebench::python {
namespace {

std::uint64_t main_thread = 0;

int join_and_step_back(PyObject* /*unused*/, PyFrameObject* /*frame*/, int /*event*/,
                       PyObject* /*argument*/) {
  PyEval_SetProfile(nullptr, nullptr);
  // A watch that some other thread begins does not take the main one's work in.
  if (PyThread_get_thread_ident() != main_thread) watch_this_thread();
  return 0;
}

/// A profile function is the one thing that another thread can be made to run. Returns false if one has its
/// own.
bool watch_running_threads() {
  PyThreadState* own = PyThreadState_Get();
  std::vector<PyThreadState*> others;
  for (PyThreadState* each = PyInterpreterState_ThreadHead(own->interp); each != nullptr;
       each = PyThreadState_Next(each)) {
    if (each != own && each->c_profilefunc != join_and_step_back) others.push_back(each);
  }
  if (others.empty()) return true;
  if (own->c_profilefunc != nullptr || std::ranges::any_of(others, &PyThreadState::c_profilefunc))
    return false;
#if PY_VERSION_HEX >= 0x030C0000
  PyEval_SetProfileAllThreads(join_and_step_back, nullptr);
  PyEval_SetProfile(nullptr, nullptr);
#else
  for (PyThreadState* each : others) _PyEval_SetProfile(each, join_and_step_back, nullptr);
#endif
  return true;
}

}  // namespace

void bind_scope(pybind11::module_& module) {
  module.def("watch_this_thread", &watch_this_thread);
  module.def("watch_running_threads", [](std::uint64_t main) {
    main_thread = main;
    return watch_running_threads();
  });
  module.def("watch_main_thread",
             [] { Py_AddPendingCall([](void*) { return watch_this_thread(), 0; }, nullptr); });
  module.def("is_hooked", [] { return c10::impl::tls_is_dispatch_key_included(intercept::kHookKey); });
  module.def("before_first_computation", [](const pybind11::object& begin) {
    if (begin.is_none()) return intercept::before_first_computation(nullptr);
    intercept::before_first_computation([held = share<pybind11::object>(begin)] {
      const pybind11::gil_scoped_acquire lock;
      (*held)();
    });
  });
}

}  // namespace freebench::python
