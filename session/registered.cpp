// Tells config/ what the registries hold.
#include "config/registered.h"

#include "compare/route.h"
#include "handlers/handler.h"

namespace freebench::registered {

std::vector<std::string> layer_names() { return perturb::layer_names(); }

std::vector<std::string> handler_names() {
  std::vector<std::string> names;
  for (const auto& [name, type] : handlers::handler_types()) {
    if (!type.traits.is_internal) names.push_back(name);
  }
  return names;
}

LayerTraits layer(const std::string& name) {
  if (name == perturb::kShadow) return {.expectation = Expectation::kWider, .carries_errors = true};
  return {perturb::find_layer(name).layer->expectation()};
}

HandlerTraits handler(const std::string& name) { return handlers::handler_types().at(name).traits; }

void check_environment() { compare::default_route(); }

}  // namespace freebench::registered
