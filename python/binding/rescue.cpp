#include <freebench/deviation.h>
#include <freebench/plan.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "binding.h"
#include "compare/verification.h"
#include "config/spelling.h"
#include "rules/runs.h"

namespace freebench::python {
namespace {

namespace py = pybind11;
using Texts = std::vector<std::string>;
using PlanTuple = std::tuple<std::vector<std::tuple<std::string, std::string, Texts>>, Texts,
                             std::vector<std::pair<std::string, std::string>>>;

/// `values` is a freebench._capture.trials.trial.Outcome.
StepValues step_values(py::handle values) {
  const auto tensors = [&](const char* field) {
    std::vector<at::Tensor> list;
    for (const py::handle each : values.attr(field)) list.push_back(unwrap(each));
    return list;
  };
  return {.outputs = tensors("outputs"),
          .gradients = tensors("gradients"),
          .weights_before = tensors("weights_before"),
          .weights_after = tensors("weights_after")};
}

}  // namespace

void bind_rescue(py::module_& module) {
  module.def("load_plan", [](const std::filesystem::path& file) {
    const Plan plan = load_plan(file);
    PlanTuple tuple;
    std::get<1>(tuple) = plan.lines;
    for (const LoweredModule& each : plan.lowered) std::get<2>(tuple).emplace_back(each.name, each.to);
    for (const PlannedModule& each : plan.modules)
      std::get<0>(tuple).emplace_back(each.name, each.dtype, each.returns);
    return tuple;
  });
  module.def("save_plan", [](const PlanTuple& tuple, const std::filesystem::path& file) {
    Plan plan{.lines = std::get<1>(tuple)};
    for (const auto& [name, to] : std::get<2>(tuple)) plan.lowered.push_back({name, to});
    for (const auto& [name, dtype, returns] : std::get<0>(tuple))
      plan.modules.push_back({name, dtype, returns});
    save_plan(plan, file);
  });
  module.def("deviation", [](py::handle actual, py::handle wide) {
    const Deviation found = deviation(step_values(actual), step_values(wide));
    return std::tuple(found.outputs, found.gradients, found.updates, !found.absorbs, found.identical);
  });
  module.def("output_error", [](py::handle actual, py::handle exact) {
    return deviation(step_values(actual), step_values(exact)).all_outputs;
  });
  module.def("nearest", &nearest_names);
  module.def("suggest", &suggest);
  module.def("stands_apart", [](py::handle tensor) { return wrap(compare::stands_apart(unwrap(tensor))); });
  module.def("ordinary_deviation", &ordinary_deviation);
  module.def("rescue_tolerance", &rules::rescue_tolerance);
}

}  // namespace freebench::python
