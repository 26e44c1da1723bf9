// Cuts a pair of equally shaped tensors into chunks, so that scratch memory does not grow with the tensors.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <cstdint>

#include "compare/device/traits.h"
#include "compare/kernels.h"
#include "compare/merge.h"
#include "compare/route.h"

namespace freebench::compare {

/// The fewest dimensions that describe both tensors, innermost first by the strides of `actual`.
struct PairLayout {
  using Extents = c10::SmallVector<std::int64_t, 6>;

  PairLayout(const at::Tensor& of_actual, const at::Tensor& of_reference);
  [[nodiscard]] bool is_consecutive(const Extents& strides) const {
    return sizes.size() == 1 && strides[0] == 1;
  }

  Extents sizes;
  Extents actual;  ///< strides, like the next
  Extents reference;
};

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
    Sums first;
    std::vector<Sums> later(std::max<std::int64_t>(count() - 1, 0));
    for_each([&](std::int64_t chunk, Run a, Run r, std::int64_t size) {
      add(a, r, size, chunk == 0 ? first : later[chunk - 1]);
    });
    for (const Sums& each : later) merge(first, each);
    return first;
  }

 private:
  void for_each(c10::function_ref<void(std::int64_t, Run, Run, std::int64_t)> visit) const;

  struct Side {
    const std::byte* data;
    Element element;
    std::int64_t width;
    const PairLayout::Extents& strides;
  };

  Run run(const Side& side, std::int64_t first, std::int64_t count, std::vector<double>& scratch) const;

  std::int64_t elements_;
  PairLayout layout_;
  Side actual_;
  Side reference_;
};

/// Null where the route or the tensor calls for ATen operations.
inline const Kernels* kernels_for(const at::Tensor& tensor, Route route = default_route()) {
  return tensor.is_cpu() && !tensor.is_neg() ? kernels_of(route) : nullptr;
}

/// For any device: calls `visit` on corresponding views of at most `limit` elements, in row-major order.
void for_each_slice(const at::Tensor& actual, const at::Tensor& reference,
                    c10::function_ref<void(const at::Tensor&, const at::Tensor&)> visit,
                    std::int64_t limit = 1 << 20);

/// The same with flat pieces, both on actual's device and in the widest floating dtype that it has.
void for_each_device_chunk(const at::Tensor& actual, const at::Tensor& reference,
                           c10::function_ref<void(const at::Tensor&, const at::Tensor&)> visit);

}  // namespace freebench::compare
