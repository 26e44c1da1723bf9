#pragma once

#include <yaml-cpp/yaml.h>

#include <string>

namespace freebench {

/// The most values in a document or in a list, counting each alias as what it stands for.
inline constexpr std::size_t kMostValues = 100'000;

/// As YAML::Load. Throws std::length_error for a document that is nested more than 32 deep, or that its
/// aliases expand beyond kMostValues or 4 MiB of text.
YAML::Node load_bounded(const std::string& text);

}  // namespace freebench
