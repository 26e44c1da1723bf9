#include "rules/lowering.h"

#include <pybind11/stl.h>

#include "binding.h"
#include "compare/distributions.h"
#include "compare/quantize.h"

namespace freebench::python {
namespace {

const Scaling& scaling_of(const std::string& name, const std::string& role) {
  const Recipe* recipe = find_recipe(name);
  if (recipe == nullptr) throw std::invalid_argument("there is no format " + name);
  return role == "input" ? recipe->input : role == "weight" ? recipe->weight : recipe->gradient;
}

std::vector<rules::Candidate> candidates_of(const std::vector<std::pair<double, double>>& pairs) {
  std::vector<rules::Candidate> all;
  all.reserve(pairs.size());
  for (const auto& [error, work] : pairs) all.push_back({error, work});
  return all;
}

}  // namespace

void bind_lowering(pybind11::module_& module) {
  using pybind11::handle;
  using Text = const std::string&;
  using Pairs = const std::vector<std::pair<double, double>>&;
  module.def("recipes", [] {
    std::vector<std::string_view> names(kRecipes.size());
    std::ranges::transform(kRecipes, names.begin(), &Recipe::name);
    return names;
  });
  module.def("is_lowered", [](Text recipe, Text role) { return scaling_of(recipe, role).format != nullptr; });
  module.def("quantized", [](handle tensor, Text recipe, Text role) {
    return wrap(compare::quantized(unwrap(tensor), scaling_of(recipe, role)));
  });
  module.def("lower", [](handle tensor, Text recipe, Text role) {
    const Scaling& scaling = scaling_of(recipe, role);
    const compare::Lowered lowered = compare::lower(unwrap(tensor), scaling);
    const bool is_scaled = scaling.scale != Scaling::Scale::kNone;
    return std::tuple(wrap(lowered.change), is_scaled ? 0 : lowered.largest / scaling.format->largest,
                      lowered.underflow);
  });
  module.def("effect_of", [](handle change, handle adjoint) {
    const compare::Effect effect = compare::effect_of(unwrap(change), unwrap(adjoint));
    return std::pair(effect.sum, effect.squares);
  });
  module.def("stored_bytes", [](Text recipe, std::int64_t rows, std::int64_t columns) {
    return stored_bytes(scaling_of(recipe, "weight"), rows, columns);
  });
  module.def("mean_kl",
             [](handle actual, handle exact) { return compare::mean_kl(unwrap(actual), unwrap(exact)); });
  module.def("kl_probe", [](handle logits, handle signs) {
    return wrap(compare::kl_probe(unwrap(logits), unwrap(signs)));
  });
  module.def("joint_error", [](Pairs all, const std::vector<std::size_t>& chosen) {
    return rules::joint_error(candidates_of(all), chosen);
  });
  module.def("lowering_order", [](Pairs all) { return rules::lowering_order(candidates_of(all)); });
  module.def("choose_lowered", [](Pairs all, double tolerance) {
    return rules::choose_lowered(candidates_of(all), tolerance);
  });
}

}  // namespace freebench::python
