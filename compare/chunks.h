// Cuts a pair of equally shaped tensors into chunks, so that scratch memory does not grow with the tensors.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <cstdint>

#include "compare/kernels.h"
#include "compare/merge.h"
#include "compare/route.h"

namespace freebench::compare {

/// Two host tensors of any strides, as runs of consecutive elements that correspond.
class HostChunks {
 public:
  /// Fixed, so that sums do not depend on the number of threads.
  static constexpr std::int64_t kSize = 128 * kBlock;

  HostChunks(const at::Tensor& actual, const at::Tensor& reference);

  [[nodiscard]] std::int64_t count() const { return (elements_ + kSize - 1) / kSize; }

  /// Calls `add(actual, reference, elements, sums)` for every chunk, from several threads, and merges the
  /// sums.
  template <class Sums>
  [[nodiscard]] Sums sum(const auto& add) const {
    c10::SmallVector<Sums, 4> partial(std::max<std::int64_t>(count(), 1));
    for_each([&](std::int64_t chunk, Run a, Run r, std::int64_t size) { add(a, r, size, partial[chunk]); });
    for (std::size_t chunk = 1; chunk < partial.size(); ++chunk) merge(partial[0], partial[chunk]);
    return partial[0];
  }

 private:
  void for_each(c10::function_ref<void(std::int64_t, Run, Run, std::int64_t)> visit) const;

  using Extents = c10::SmallVector<std::int64_t, 6>;
  struct Side {
    const std::byte* data;
    Element element;
    std::int64_t width;
    Extents strides;
  };

  Run run(const Side& side, std::int64_t first, std::int64_t count, std::vector<double>& scratch) const;

  std::int64_t elements_;
  Extents sizes_;  // innermost first, after merging the dimensions that both sides allow
  Side actual_;
  Side reference_;
};

/// Null where the route or the tensor calls for ATen operations.
inline const Kernels* kernels_for(const at::Tensor& tensor, Route route = default_route()) {
  return tensor.is_cpu() && !tensor.is_neg() ? kernels_of(route) : nullptr;
}

/// For any device: calls `visit` on corresponding views of at most 2^20 elements, in row-major order.
void for_each_slice(const at::Tensor& actual, const at::Tensor& reference,
                    c10::function_ref<void(const at::Tensor&, const at::Tensor&)> visit);

/// The same with flat pieces, both on actual's device and in the widest floating dtype that it has.
void for_each_device_chunk(const at::Tensor& actual, const at::Tensor& reference,
                           c10::function_ref<void(const at::Tensor&, const at::Tensor&)> visit);

/// float64, or float32 on a device without it.
at::ScalarType widest_dtype(at::Device device);

}  // namespace freebench::compare
