// Writes the safetensors format, for reproducers and saved batches.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>
#include <vector>

namespace freebench {

class SafetensorsWriter {
 public:
  static bool can_hold(at::ScalarType dtype);

  /// Copies the values. Add the widest dtypes first, so that each tensor is aligned.
  void add(std::string name, const at::Tensor& tensor);
  [[nodiscard]] std::size_t count() const { return entries_.size(); }
  [[nodiscard]] std::size_t bytes() const { return data_.size(); }

  [[nodiscard]] std::string file(const std::map<std::string, std::string>& metadata) const;

 private:
  struct Entry {
    std::string name;
    at::ScalarType dtype;
    std::vector<std::int64_t> shape;
    std::array<std::size_t, 2> offsets;
  };

  std::vector<Entry> entries_;
  std::string data_;
};

}  // namespace freebench
