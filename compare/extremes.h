// The largest values of a tensor, and whether it holds a NaN, from one pass over it.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "common/measures.h"
#include "compare/device/late_value.h"
#include "compare/route.h"

namespace freebench::compare {

/// Whether extremes() reads the tensor without calling an operator.
bool has_extremes_kernel(const at::Tensor& tensor, Route route = default_route());

/// For a floating tensor with at least one value. On a device it waits.
Extremes extremes(const at::Tensor& tensor, Route route = default_route());

/// Measures tensors on their devices, with one launch each, and brings the numbers over in batches. Nothing
/// waits but Slot::get.
class DeviceExtremes {
  struct Page {
    c10::Stream stream;
    at::Tensor rows;  // of the least and the largest value
    std::int64_t used = 0;
    std::optional<LateValue> sent;
  };

 public:
  struct Slot {
    std::shared_ptr<const Page> page;
    std::int64_t row;

    [[nodiscard]] bool has_arrived() const { return page->sent && page->sent->has_arrived(); }
    /// After send().
    [[nodiscard]] Extremes get() const;
  };

  Slot add(const at::Tensor& tensor);
  /// Starts all that has been added on its way to the host.
  void send();

 private:
  std::vector<std::shared_ptr<Page>> open_;  // one for each stream and dtype
};

}  // namespace freebench::compare
