// A twin that waits, kept as its difference from the program's tensor.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace freebench::perturb {

/// One byte for each value, with a scale for each 64. No value comes back further from the twin than the
/// program's own is, and all of them together about a hundredth as far.
class Residue {
 public:
  /// For two flat tensors on one device, which it waits for. Nothing if they are not finite, or further apart
  /// than `most_error`, relatively.
  static std::optional<Residue> between(const at::Tensor& real, const at::Tensor& twin, double most_error);

  /// `twin` may be on the host when `real` is not.
  void restore(const at::Tensor& real, const at::Tensor& twin) const;

  at::Tensor bytes;  ///< it may be moved to the host
};

}  // namespace freebench::perturb
