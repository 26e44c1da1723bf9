// Notices writes that bypass the dispatcher.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include "compare/readout.h"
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

/// Checksums of a storage, from when it and its twin last went together.
class StorageChecksum {
 public:
  enum class Change : std::uint8_t { kNone, kSome, kAll };
  /// Flat. They are asked for only if some must be written.
  using TwinValues = c10::function_ref<at::Tensor()>;

  /// Says that `part` and its twin go together as they are now.
  void renew(const Part& part, compare::Readout* readout);
  /// Says that no block of the twin holds anything yet, so that each is copied when it is first used.
  void invalidate(const at::Tensor& tensor);

  [[nodiscard]] bool has_gaps() const { return has_gaps_; }
  [[nodiscard]] bool is_open() const { return on_host_.empty() && on_device_.empty(); }

  /// Copies the blocks of `part` that have changed into `twin`. It waits for a device, and
  /// reads `readout` if that is not null.
  Change refresh(const Part& part, TwinValues twin, compare::Readout* readout);
  /// Whether refresh() would find a change. It waits for a device.
  [[nodiscard]] bool differs_from(const at::Tensor& tensor) const;
  /// For a device, without waiting: whether refresh() would have found a change.
  [[nodiscard]] compare::Lazy<bool> has_changed(const at::Tensor& tensor, compare::Readout& readout) const;

 private:
  /// One of the checksums of a measurement.
  struct Pending {
    std::shared_ptr<const compare::Lazy<std::vector<double>>> sums;
    std::size_t index = 0;

    [[nodiscard]] bool is_other_than(const Pending& now) const {
      return sums && (**sums)[index] != (**now.sums)[now.index];
    }
  };

  static std::vector<Pending> take_on_device(const at::Tensor& tensor, compare::Readout* readout);
  Change refresh_on_device(const at::Tensor& tensor, TwinValues twin, compare::Readout* readout);

  c10::SmallVector<std::uint64_t, 4> on_host_;
  std::vector<Pending> on_device_;
  bool has_gaps_ = false;
};

}  // namespace freebench::perturb
