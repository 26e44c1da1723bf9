#include "rules/verification.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "binding.h"
#include "compare/precision.h"
#include "compare/verification.h"
#include "intercept/reference_run.h"
#include "rules/runs.h"

namespace freebench::python {
namespace {

/// Each function takes a dtype as a tensor that has it. Null for integers.
const Precision* precision_like(pybind11::handle like) {
  const at::Tensor tensor = unwrap(like);
  return tensor.is_floating_point() ? &compare::format_of(tensor.scalar_type()) : nullptr;
}

double mask_from(const Precision* precision) {
  return precision == nullptr ? HUGE_VAL : rules::least_mask(*precision);
}

double result_error(pybind11::handle actual, pybind11::handle reference) {
  const Precision* own = precision_like(actual);
  if (own == nullptr)
    return compare::checker_columns(unwrap(actual), unwrap(reference))[compare::kUnequalColumn];
  const auto [exact, rounded] = compare::distances(unwrap(actual), unwrap(reference), mask_from(own));
  return rules::verified_error(exact, rounded, *own);
}

/// A NaN that only the nudged run has comes from an input that was pushed over an edge, and says nothing.
double movement(pybind11::handle nudged, pybind11::handle reference, pybind11::handle like) {
  const Precision* own = precision_like(like);
  if (own == nullptr) return result_error(nudged, reference);
  const at::Tensor exact = unwrap(reference);
  const at::Tensor is_mask = exact.abs().ge(mask_from(own));
  return rules::finite_error(
      compare::distances(unwrap(nudged).masked_fill(is_mask, 0), exact.masked_fill(is_mask, 0), HUGE_VAL)[0]);
}

}  // namespace

void bind_verification(pybind11::module_& module) {
  using pybind11::handle;
  module.def("run_as_reference", &intercept::run_as_reference);
  module.def("has_reference", &intercept::has_reference);
  module.def("result_error", &result_error);
  module.def("movement", &movement);
  module.def("is_likely_dropout", &rules::is_likely_dropout);
  module.def("verification_limits", [](handle like, double moved) {
    return std::pair(rules::warning_limit(precision_like(like), moved),
                     rules::error_limit(precision_like(like), moved));
  });
  module.def("checker_columns", [](handle actual, handle reference) {
    return compare::checker_columns(unwrap(actual), unwrap(reference));
  });
  module.def("nudged", [](handle tensor, handle like, std::uint64_t seed) {
    return wrap(compare::nudged(unwrap(tensor), compare::format_of(unwrap(like).scalar_type()), seed));
  });
  module.def("drawn", [](const std::vector<std::int64_t>& shape, handle like,
                         const std::array<double, 4>& recorded, std::uint64_t seed) {
    return wrap(compare::drawn(shape, unwrap(like).scalar_type(),
                               {recorded[0], recorded[1], recorded[2], recorded[3]},
                               mask_from(precision_like(like)), seed));
  });
}

}  // namespace freebench::python
