// What options need to know of the layers and handlers. session/registered.cpp answers from the registries.
#pragma once

#include <string>
#include <vector>

#include "common/traits.h"

namespace freebench::registered {

std::vector<std::string> layer_names();
std::vector<std::string> handler_names();
LayerTraits layer(const std::string& name);
HandlerTraits handler(const std::string& name);

/// Throws std::invalid_argument for a bad environment variable.
void check_environment();

}  // namespace freebench::registered
