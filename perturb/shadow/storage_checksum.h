// Notices writes that bypass the dispatcher.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include "intercept/rows.h"

namespace freebench::perturb {

/// A tensor, or some of its rows.
struct Part {
  Part(const at::Tensor& whole) : tensor(whole) {}  // NOLINT(*-explicit-constructor)
  explicit Part(const intercept::Rows& some) : tensor(some.table), rows(&some) {}

  /// Whether it is on the host, and so small a part of its storage that the rest should not be touched.
  [[nodiscard]] bool is_small() const;

  const at::Tensor& tensor;
  const intercept::Rows* rows = nullptr;
};

/// Checksums of a storage, from when it and its twin last went together. A device keeps its own.
class StorageChecksum {
 public:
  enum class Change : std::uint8_t { kNone, kSome, kAll };

  /// Says that `part` and its twin go together as they are now.
  void renew(const Part& part);
  /// Says that no block of the twin holds anything yet, so that each is copied when it is first used.
  void invalidate(const at::Tensor& tensor);

  [[nodiscard]] bool has_gaps() const { return has_gaps_; }
  [[nodiscard]] bool is_open() const { return on_host_.empty() && !on_device_.defined(); }

  /// Copies the blocks of `part` that have changed into `twin`, which is flat. On a device it can tell what
  /// changed only if it `may_wait`.
  Change refresh(const Part& part, const at::Tensor& twin, bool may_wait);

 private:
  Change refresh_on_device(const at::Tensor& tensor, const at::Tensor& twin, bool may_wait);

  c10::SmallVector<std::uint64_t, 4> on_host_;
  at::Tensor on_device_;
  bool has_gaps_ = false;
};

}  // namespace freebench::perturb
