// A mutation alters an input of a whole step, as a later batch might. A layer, in contrast, alters one call.
#pragma once

#include <ATen/core/Tensor.h>
#include <freebench/export.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace freebench::perturb {

class Domain;

struct Mutating {
  at::Tensor values;  ///< float64 on the host, to be written into; they are made legal afterwards
  const Domain& domain;
  double amount;      ///< above 0, and 1 for all that the domain allows
  std::int64_t draw;  ///< chooses the rows; 0 is the first
};

/// Returns what it has done, with "{}" for the input's name; or nothing if it does not apply.
using Mutation = std::function<std::string(Mutating&)>;

/// `const bool kName = add_mutation("name", ...);` They are tried by rising `rank`.
bool add_mutation(const std::string& name, int rank, const Mutation& mutation);
FREEBENCH_API std::vector<std::string> mutation_names();

struct Mutated {
  at::Tensor tensor;
  std::string words;
};

/// Applies a mutation, or the layer of that name, to `values`, within the domain of `given`. Nothing if that
/// changes no value. Throws std::invalid_argument for an unknown name.
FREEBENCH_API std::optional<Mutated> mutate(const std::string& name, const at::Tensor& values,
                                            const at::Tensor& given, double reach, double amount,
                                            std::int64_t draw);

/// Another batch that the source of `given` might deliver. Inputs of one batch take the same `draw`, so that
/// their rows stay together. Masks, offsets and positions stay as they are.
FREEBENCH_API at::Tensor neighbour_of(const at::Tensor& given, double reach, std::int64_t draw);

/// A step from `values` along a slope, within the domain of `given`: `amount` of the way to its bounds, or
/// with a `height`, as far as makes that zero. Undefined if there is no such step.
FREEBENCH_API at::Tensor climb(const at::Tensor& values, const at::Tensor& given, double reach,
                               const at::Tensor& slope, double amount, std::optional<double> height);

}  // namespace freebench::perturb
