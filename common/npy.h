// NumPy's files, for the gradient monitor and for records of MindSpore.
#pragma once

#include <filesystem>
#include <span>
#include <string>

namespace freebench {

/// The sizes, separated by ", ".
std::string joined(std::span<const std::int64_t> sizes);

/// A NumPy array in the .npy format. `dtype` is such as "|b1".
std::string encode_array(std::string_view dtype, std::span<const std::int64_t> shape, std::string_view bytes);

struct Directions {
  std::string shape;
  std::string bytes;
};
/// Throws std::invalid_argument unless the file is a whole array of booleans. Nothing in it is evaluated.
Directions read_directions(const std::filesystem::path& file);

/// By the first bytes of its file.
bool is_array_of_directions(std::string_view head);

}  // namespace freebench
