// The wide run, kernel by kernel, kept so that it can be swept in reverse or replayed on other inputs. The
// user's own code does not run again, so its side effects and its draws happen once.
#pragma once

#include <deque>
#include <unordered_map>

#include "perturb/shadow/twin_run.h"
#include "rules/error_state.h"

namespace freebench::grad {

/// One storage of the program's. Its tensors are flat, and hold what was last written.
struct Buffer {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;  ///< so that its address is not reused
  at::ScalarType dtype;
  std::weak_ptr<perturb::Twin> twin;
  at::Tensor wide;  ///< the twin's own memory
  at::Tensor real;  ///< a copy
  at::Tensor adjoint;
  at::Tensor start;  ///< in float64, if it was pinned before any kernel here made it
  bool is_pinned = false;
  std::optional<rules::Kernel> reader;  ///< the earliest kernel that a sweep has met so far
  bool is_shared = true;  ///< with the twin or another tape, so that it must be copied before it is written
  bool is_statistic = false;  ///< so nothing is differentiated with respect to it
};

/// The part of a buffer that a kernel used.
struct Access {
  std::shared_ptr<Buffer> buffer;  ///< null for an operand without error
  at::DimVector sizes;
  at::DimVector strides;
  std::int64_t offset = 0;
  std::shared_ptr<const intercept::Rows> rows;

  Access() = default;
  Access(std::shared_ptr<Buffer> whole, const at::Tensor& view)
      : buffer(std::move(whole)),
        sizes(view.sizes()),
        strides(view.strides()),
        offset(view.storage_offset()) {}

  /// `flat` is one of the buffer's tensors.
  [[nodiscard]] at::Tensor read(const at::Tensor& flat) const;
  void write(const at::Tensor& flat, const at::Tensor& values) const;
  /// Values that share an element, as those of an expanded tensor do, are summed into it.
  void add(const at::Tensor& flat, const at::Tensor& values) const;
};

struct TapedKernel {
  struct Input {
    Access access;
    at::Tensor wide;                     ///< if it has no buffer, or was then written
    at::Tensor real;                     ///< if it was then written
    at::ScalarType dtype = at::kDouble;  ///< in which the kernel got it
  };
  rules::Kernel site;
  intercept::Replay replay;  ///< without the program's tensors
  at::ScalarType dtype;
  bool has_own_choices;
  bool underflows = false;  ///< most of some result lies below the normal range
  std::vector<Input> inputs;
  std::vector<Access> results;  ///< one for each; without a buffer unless it is floating
  std::int64_t bytes = 0;
  std::size_t position = 0;  ///< among the kernels that were added
};

/// Use it within Shadow::exclusively.
class Tape {
 public:
  /// Flat float64 values for some buffers.
  using Values = std::unordered_map<const Buffer*, at::Tensor>;

  /// Before a kernel's real call, and after its second run.
  void will_run(const perturb::CheckedCall& checked, const perturb::TwinRun& run);
  void ran(const perturb::CheckedCall& checked, const perturb::TwinRun& run);

  /// From now on the tensor has a buffer, even without a twin. What no kernel here has made is copied now.
  Access pin(const at::Tensor& tensor, perturb::Twins& twins);
  /// A call that the tape does not hold has written this.
  void forget(const at::Tensor& tensor) { buffers_.erase(intercept::storage_of(tensor)); }
  [[nodiscard]] bool holds(const at::Tensor& tensor) const {
    return buffers_.contains(intercept::storage_of(tensor));
  }
  /// Lets go of what only a sweep needs.
  void keep_only_start();
  /// Runs the kernels again in float64, from `values` and for the other buffers from their start. All
  /// floating operands must have been pinned. Throws Skipped.
  [[nodiscard]] Values replay(Values values) const;

  /// For another sweep. It shares all tensors.
  [[nodiscard]] Tape copy() const;

  /// Null if no kernel here has used the twin.
  [[nodiscard]] std::shared_ptr<Buffer> buffer_of(const perturb::Twin& twin) const;
  /// What it holds, and what a sweep may add.
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

  std::deque<TapedKernel> kernels;

 private:
  Access access_to(const perturb::TwinRef& twin, const at::Tensor& real,
                   const intercept::Replay* for_rows = nullptr);
  void drop_dead_ends();

  std::unordered_map<const c10::StorageImpl*, std::shared_ptr<Buffer>> buffers_;
  std::unordered_map<const perturb::CheckedCall*, std::vector<TapedKernel::Input>> begun_;
  std::int64_t bytes_ = 0;
  std::size_t added_ = 0;
  std::int64_t counted_ = 0;  // of bytes_, to some kernel
  std::int64_t next_pruning_ = 1 << 22;
};

}  // namespace freebench::grad
