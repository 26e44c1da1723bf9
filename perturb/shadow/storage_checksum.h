// Notices writes that bypass the dispatcher.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

namespace freebench::perturb {

/// Checksums of a storage, from when it and its twin last went together. A device keeps its own.
class StorageChecksum {
 public:
  enum class Change : std::uint8_t { kNone, kSome, kAll };

  /// Says that `tensor` and its twin go together as they are now.
  void renew(const at::Tensor& tensor);

  [[nodiscard]] bool is_open() const { return on_host_.empty() && !on_device_.defined(); }

  /// Copies the blocks of `tensor` that have changed into `twin`, which is flat. On a device it can tell what
  /// changed only if it `may_wait`.
  Change refresh(const at::Tensor& tensor, const at::Tensor& twin, bool may_wait);

 private:
  Change refresh_on_device(const at::Tensor& tensor, const at::Tensor& twin, bool may_wait);

  c10::SmallVector<std::uint64_t, 4> on_host_;
  at::Tensor on_device_;
};

}  // namespace freebench::perturb
