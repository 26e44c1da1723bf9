// The wide run of one step, kernel by kernel, kept so that it can be swept in reverse.
#pragma once

#include <deque>
#include <unordered_map>

#include "perturb/shadow/twin_run.h"
#include "rules/error_state.h"

namespace freebench::grad {

/// One storage of the program's. Its tensors are flat, and hold what was last written.
struct Buffer {
  std::weak_ptr<perturb::Twin> twin;
  at::Tensor wide;  ///< the twin's own memory
  at::Tensor real;  ///< a copy
  at::Tensor adjoint;
  std::optional<rules::Kernel> reader;  ///< the earliest kernel that a sweep has met so far
  bool is_shared = true;  ///< with the twin or another graph, so that it must be copied before it is written
  bool is_statistic = false;  ///< so nothing is differentiated with respect to it
};

/// The part of a buffer that a kernel used.
struct Access {
  std::shared_ptr<Buffer> buffer;  ///< null for an operand without error
  at::DimVector sizes;
  at::DimVector strides;
  std::int64_t offset = 0;
  std::shared_ptr<const intercept::Rows> rows;

  /// `flat` is one of the buffer's tensors.
  [[nodiscard]] at::Tensor read(const at::Tensor& flat) const;
  void write(const at::Tensor& flat, const at::Tensor& values) const;
  /// Values that share an element, as those of an expanded tensor do, are summed into it.
  void add(const at::Tensor& flat, const at::Tensor& values) const;
};

struct WideKernel {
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
  std::vector<Access> results;  ///< one for each; without a buffer unless it is measured
  std::int64_t bytes = 0;
  std::size_t position = 0;  ///< among the kernels that were added
};

/// Use it within Shadow::exclusively.
class WideGraph {
 public:
  /// Before the real call.
  std::vector<WideKernel::Input> inputs_of(const perturb::CheckedCall& checked, const perturb::TwinRun& run);
  /// After the second run.
  void add(const perturb::CheckedCall& checked, const perturb::TwinRun& run,
           std::vector<WideKernel::Input> inputs);

  /// For another sweep. It shares all tensors.
  [[nodiscard]] WideGraph copy() const;

  /// Null if no kernel here has used the twin.
  [[nodiscard]] std::shared_ptr<Buffer> buffer_of(const perturb::Twin& twin) const;
  /// What it holds, and what a sweep may add.
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

  std::deque<WideKernel> kernels;

 private:
  Access access_to(const perturb::TwinRef& twin, const at::Tensor& real,
                   const intercept::Replay* for_rows = nullptr);
  void drop_dead_ends();

  std::unordered_map<const perturb::Twin*, std::shared_ptr<Buffer>> buffers_;
  std::int64_t bytes_ = 0;
  std::size_t added_ = 0;
  std::int64_t counted_ = 0;  // of bytes_, to some kernel
  std::int64_t next_pruning_ = 1 << 22;
};

}  // namespace freebench::grad
