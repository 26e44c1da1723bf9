// What a forward pass was given, for running it again. docs/report.md describes its file.
#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>
#include <string>
#include <vector>

#include "intercept/generators.h"

namespace freebench {

/// It holds the program's tensors, not copies. Safe to use from several threads.
class Batch {
 public:
  /// Notes the generators' states.
  explicit Batch(at::Device device) : generators_(device, /*with_cpu=*/true) {}

  /// One that it has already is left out, and so is one that cannot be stored.
  void add(std::string name, const at::Tensor& tensor);

  [[nodiscard]] std::int64_t bytes() const;
  /// The content of a safetensors file. Tensors that have been written since are only named in its metadata.
  [[nodiscard]] std::string file(std::int64_t step) const;

 private:
  struct Item {
    std::string name;
    at::Tensor tensor;
    std::int64_t version;
  };

  intercept::GeneratorStates generators_;
  mutable std::mutex mutex_;
  std::vector<Item> items_;
};

}  // namespace freebench
