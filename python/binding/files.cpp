// See Note [Whose file is it].
#include "common/files.h"

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "binding.h"
#include "common/own_files.h"
#include "python/guard/file_guard.h"

namespace freebench::python {

void bind_files(pybind11::module_& module) {
  using guard::FileGuard;
  using Unlocked = pybind11::call_guard<pybind11::gil_scoped_release>;
  module.def("write_own", &write_own, Unlocked());
  module.def("keep_own", &keep_own, Unlocked());
  module.def("remove_own", &remove_own, Unlocked());
  module.def("own_versions", &own_versions);
  module.def("find_own", &find_own);
  module.def("draft_for", &draft_for);
  pybind11::class_<FileGuard>(module, "FileGuard", pybind11::module_local())
      .def(pybind11::init<const std::vector<std::filesystem::path>&>())
      .def_static("is_available", &FileGuard::is_available)
      .def("enter", &FileGuard::enter)
      .def("finish", &FileGuard::finish, Unlocked());
}

}  // namespace freebench::python
