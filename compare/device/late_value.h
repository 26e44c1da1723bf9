// A small tensor that is copied to the host without making the host wait.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <optional>

#include "compare/device/traits.h"

namespace freebench::compare {

class LateValue {
 public:
  explicit LateValue(const at::Tensor& tensor)
      : value_(tensor.to(at::kCPU, tensor.scalar_type(), /*non_blocking=*/true)) {
    if (!tensor.is_cpu()) copied_.emplace(tensor.device().type()).record(current_stream(tensor.device()));
  }

  [[nodiscard]] bool has_arrived() const { return !copied_ || copied_->query(); }
  /// Waits, unless it has arrived.
  [[nodiscard]] const at::Tensor& get() const {
    if (copied_ && !copied_->query()) copied_->synchronize();
    return value_;
  }

 private:
  at::Tensor value_;
  std::optional<c10::Event> copied_;
};

}  // namespace freebench::compare
