#include "rules/rescue.h"

#include <freebench/deviation.h>
#include <freebench/plan.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "binding.h"
#include "compare/verification.h"
#include "config/spelling.h"
#include "grad/narrow_updates.h"

namespace freebench::python {
namespace {

namespace py = pybind11;
using Texts = std::vector<std::string>;
using Pairs = std::vector<std::pair<std::string, std::string>>;
/// As dataclasses.astuple gives it.
using PlanTuple = std::tuple<std::vector<std::tuple<std::string, std::string, Texts, Pairs, bool>>, Texts,
                             Pairs, std::vector<std::tuple<std::string, std::string, Texts>>>;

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
          .weights_after = tensors("weights_after"),
          .gradient_sizes = values.attr("gradient_sizes").cast<std::vector<std::int64_t>>()};
}

PlanTuple tuple_of(const Plan& plan) {
  PlanTuple tuple;
  auto& [modules, lines, lowered, updates] = tuple;
  for (const PlannedModule& each : plan.modules)
    modules.emplace_back(each.name, each.dtype, each.returns, each.lines, each.stays_wide);
  lines = plan.lines;
  for (const LoweredModule& each : plan.lowered) lowered.emplace_back(each.name, each.to);
  for (const PlannedUpdate& each : plan.updates) updates.emplace_back(each.name, each.by, each.state);
  return tuple;
}

Plan plan_of(const PlanTuple& tuple) {
  const auto& [modules, lines, lowered, updates] = tuple;
  Plan plan{.lines = lines};
  for (const auto& each : modules) plan.modules.push_back(std::make_from_tuple<PlannedModule>(each));
  for (const auto& [name, to] : lowered) plan.lowered.push_back({name, to});
  for (const auto& [name, by, state] : updates) plan.updates.push_back({name, by, state});
  return plan;
}

void bind_rules(py::module_& module) {
  module.def("rescue_allowance", &rules::rescue_allowance);
  module.def("tolerance_below", &rules::tolerance_below);
  module.def("has_headroom", &rules::has_headroom);
  module.def("rescue_aim", &rules::rescue_aim);
  module.def("is_progress", &rules::is_progress);
  module.def("has_margin", &rules::has_margin);
  module.def("is_cheaper", [](std::pair<double, double> cost, std::pair<double, double> other) {
    return rules::is_cheaper({cost.first, cost.second}, {other.first, other.second});
  });
}

void bind_updates(py::module_& module) {
  module.def("need_of_weight", [](py::handle before, py::handle after) {
    const grad::UpdateNeed need = grad::need_of_weight(unwrap(before), unwrap(after));
    return std::tuple(need.is_absorbed, need.is_at_risk, need.needs_float32);
  });
  module.def("state_needs_float32", [](py::handle state, py::handle next, py::handle weight) {
    return grad::state_needs_float32(unwrap(state), unwrap(next), unwrap(weight).scalar_type());
  });
  module.def("round_and_keep_rest", [](py::handle weight, py::handle wide, bool in_float32) {
    return wrap(
        grad::round_and_keep_rest(unwrap(weight), unwrap(wide), in_float32 ? at::kFloat : at::kBFloat16));
  });
  module.def("round_stochastically", [](py::handle weight, py::handle wide, py::handle uniform) {
    grad::round_stochastically(unwrap(weight), unwrap(wide), unwrap(uniform));
  });
}

}  // namespace

void bind_rescue(py::module_& module) {
  module.def("load_plan", [](const std::filesystem::path& file) { return tuple_of(load_plan(file)); });
  module.def("save_plan", [](const PlanTuple& tuple, const std::filesystem::path& file) {
    save_plan(plan_of(tuple), file);
  });
  module.def("condensed", [](py::handle tensor) { return wrap(condensed(unwrap(tensor))); });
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
  bind_rules(module);
  bind_updates(module);
}

}  // namespace freebench::python
