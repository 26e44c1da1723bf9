#include "session/agreement.h"

#include <pybind11/stl.h>

#include "binding.h"

namespace freebench::python {
namespace {

/// The caller keeps the function alive.
Agreements::Program program_of(pybind11::handle function) {
  return [function] {
    const pybind11::gil_scoped_acquire lock;
    std::vector<at::Tensor> results;
    for (const pybind11::handle each : function()) results.push_back(unwrap(each));
    return results;
  };
}

}  // namespace

void bind_agreement(pybind11::module_& module) {
  using pybind11::handle;
  using Unlocked = pybind11::call_guard<pybind11::gil_scoped_release>;
  module.def(
      "same",
      [](Session& session, handle first, handle second) {
        Agreements::same(session, program_of(first), program_of(second));
      },
      Unlocked());
  module.def(
      "isolated",
      [](Session& session, handle as_given, const std::vector<handle>& changed, handle with_own_changed) {
        std::vector<Agreements::Program> programs(changed.size());
        std::ranges::transform(changed, programs.begin(), program_of);
        Agreements::isolated(session, program_of(as_given), std::move(programs),
                             program_of(with_own_changed));
      },
      Unlocked());
}

}  // namespace freebench::python
