#include "perturb/mutation.h"

#include <algorithm>
#include <map>

#include "perturb/domain.h"
#include "perturb/layers.h"

namespace freebench::perturb {
namespace {

std::map<std::string, std::pair<int, Mutation>>& mutations() {
  static std::map<std::string, std::pair<int, Mutation>> known;
  return known;
}

Mutation mutation_named(const std::string& name, at::ScalarType dtype) {
  if (const auto found = mutations().find(name); found != mutations().end()) return found->second.second;
  if (name == kShadow || std::ranges::count(layer_names(), name) == 0)
    throw std::invalid_argument("perturb: no layer is called '" + name +
                                "'; register it with register_layer");
  return [name, dtype](Mutating& input) {
    Rerun rerun{.inputs = {input.values.to(dtype)}, .precision = dtype};
    if (input.domain.is_discrete() || !find_layer(name).layer->perturb(rerun)) return std::string();
    input.values.copy_(rerun.inputs.at(0));
    return "{} has been through the layer " + name;
  };
}

}  // namespace

bool add_mutation(const std::string& name, int rank, const Mutation& mutation) {
  return mutations().try_emplace(name, rank, mutation).second;
}

std::vector<std::string> mutation_names() {
  std::vector<std::string> names;
  for (const auto& [name, entry] : mutations()) names.push_back(name);
  std::ranges::sort(names, {},
                    [](const std::string& each) { return std::pair(mutations().at(each).first, each); });
  return names;
}

std::optional<Mutated> mutate(const std::string& name, const at::Tensor& values, const at::Tensor& given,
                              double reach, double amount, std::int64_t draw) {
  const Mutation mutation = mutation_named(name, given.scalar_type());
  const Domain domain(given, reach);
  if (domain.is_fixed()) return std::nullopt;
  Mutating input{in_float64_on_host(values), domain, amount, draw};
  std::string words = mutation(input);
  if (words.empty()) return std::nullopt;
  at::Tensor legal = domain.nearest(input.values);
  if (legal.equal(values) || legal.equal(domain.nearest(in_float64_on_host(values)))) return std::nullopt;
  // The words must stay true.
  const at::Tensor meant = input.values.clamp(domain.low(), domain.high());
  if (!domain.is_discrete() &&
      !in_float64_on_host(legal).clamp_(domain.low(), domain.high()).allclose(meant, 0.01, 1e-7, true))
    words += ", and then brought back into its form";
  return Mutated{std::move(legal), std::move(words)};
}

at::Tensor climb(const at::Tensor& values, const at::Tensor& given, double reach, const at::Tensor& slope,
                 double amount, std::optional<double> height) {
  const Domain domain(given, reach);
  if (domain.is_fixed() || domain.is_discrete()) return {};
  const at::Tensor from = in_float64_on_host(values);
  const at::Tensor direction = in_float64_on_host(slope).nan_to_num_(0, 1, -1);
  const auto steepness = direction.square().sum().item<double>();
  if (steepness == 0) return {};
  if (height) return domain.nearest(from.sub(direction, *height / steepness));
  const at::Tensor bounds =
      from.masked_fill(direction.gt(0), domain.high()).masked_fill_(direction.lt(0), domain.low());
  return domain.nearest(from.lerp(bounds, amount));
}

}  // namespace freebench::perturb
