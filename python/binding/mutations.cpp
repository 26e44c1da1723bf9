#include <pybind11/stl.h>

#include "binding.h"
#include "perturb/mutation.h"
#include "rules/thresholds.h"

namespace freebench::python {

void bind_mutations(pybind11::module_& module) {
  using pybind11::handle;
  using pybind11::object;
  module.def("mutation_names", &perturb::mutation_names);
  module.def("mutate",
             [](const std::string& name, handle values, handle given, double reach, double amount,
                std::int64_t draw) -> object {
               const std::optional<perturb::Mutated> made =
                   perturb::mutate(name, unwrap(values), unwrap(given), reach, amount, draw);
               if (!made) return pybind11::none();
               return pybind11::make_tuple(wrap(made->tensor), made->words);
             });
  module.def("neighbour_of", [](handle given, std::int64_t draw) {
    return wrap(perturb::neighbour_of(unwrap(given), rules::kNeighbourReach, draw));
  });
  module.def("climb",
             [](handle values, handle given, double reach, handle slope, double amount,
                std::optional<double> height) -> object {
               const at::Tensor moved =
                   perturb::climb(unwrap(values), unwrap(given), reach, unwrap(slope), amount, height);
               return moved.defined() ? wrap(moved) : pybind11::none();
             });
}

}  // namespace freebench::python
