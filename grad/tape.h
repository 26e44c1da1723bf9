// Note [The tape]
// A step's kernels, with only those tensors that cannot be computed again: weights, inputs, random masks, and
// what collectives and unseen code deliver. It can be replayed in other precisions and on other inputs, or
// swept in reverse. The user's own code does not run again, so its side effects and its draws happen once.
#pragma once

#include <deque>
#include <unordered_map>

#include "intercept/storage_table.h"
#include "perturb/shadow/constants.h"
#include "perturb/shadow/twin_run.h"
#include "rules/error_state.h"

namespace freebench::grad {

/// Values that no kernel on the tape has made.
struct Leaf {
  at::Tensor real;                            ///< a copy; on the host, if the tape is a step's
  at::Tensor wide;                            ///< only if they came with an error from before the tape
  const c10::StorageImpl* storage = nullptr;  ///< the program's, which may have gone
  std::int64_t offset = 0;                    ///< there
  bool is_trained = false;

  [[nodiscard]] const at::Tensor& best() const { return wide.defined() ? wide : real; }
};

/// One storage of the program's. Its tensors are flat.
struct Buffer {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;  ///< so that its address is not reused
  at::ScalarType dtype;
  std::int64_t size = 0;
  std::weak_ptr<perturb::Twin> twin;
  int refreshes = 0;       ///< the twin's; after another, the tape no longer knows its values
  Leaf start;              ///< empty if its first kernel fills it
  bool is_pinned = false;  ///< it does not depend on a twin
  at::Tensor choices;      ///< of a pinned buffer of integers, to notice a write that the tape does not see
  bool is_needed = false;  ///< by a sink, even after its storage has gone

  // For a sweep.
  at::Tensor wide;  ///< the twin's own memory, with what was last written
  at::Tensor adjoint;
  bool is_shared = true;  ///< with the twin or another tape, so that it must be copied before it is written
  bool is_statistic = false;  ///< so nothing is differentiated with respect to it
};

/// The part of a buffer that a kernel used.
struct Access {
  std::shared_ptr<Buffer> buffer;  ///< null for a leaf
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
    Leaf leaf;  ///< if it has no buffer, and is read
    at::ScalarType real_dtype = at::kFloat;
    at::Device device = at::kCPU;
    bool is_widened = false;  ///< it is floating in the wide run
    at::Tensor overwritten;   ///< for a sweep: its wide values, if it was then written
  };
  rules::Kernel site;
  const Place* blamed;       ///< the site's, but for a quantiser's rounding: that of its last step
  intercept::Replay replay;  ///< without the program's tensors
  at::ScalarType dtype;
  std::vector<Input> inputs;
  std::vector<Access> results;       ///< one for each; without a buffer unless it is followed
  std::vector<at::Tensor> recorded;  ///< the program's results, where a replay needs them; like leaves
  bool takes_recorded = false;       ///< in the wide run too
  bool is_quantizer = false;
  double format_error = 0;  ///< of a quantiser: the relative error that its format explains
  std::shared_ptr<const perturb::WideConstants> constants;
  std::int64_t bytes = 0;
};

/// Use it within Shadow::exclusively.
class Tape {
 public:
  enum class Use : std::uint8_t {
    kStep,
    kFunction,  ///< it also follows the choices that the twins share with the program
    kSweep,     ///< it also keeps the wide run's values
  };
  /// Its kernels' positions begin with `first`.
  explicit Tape(Use use, std::size_t first = 0) : use_(use), added_(first) {}

  /// Before a kernel's real call, and after its second run. Null if it has no result to follow.
  void will_run(const perturb::CheckedCall& checked, const perturb::TwinRun& run);
  TapedKernel* ran(const perturb::CheckedCall& checked, const perturb::TwinRun& run);

  /// The call has copied the bytes of a whole storage.
  void copied(const perturb::CheckedCall& copy, const perturb::Twin& source, const perturb::TwinRef& target);

  /// From now on the tensor has a buffer, even without a twin. What no kernel here has made is copied now.
  Access pin(const at::Tensor& tensor, perturb::Shadow& shadow);
  /// A call that the tape does not hold has written this.
  void forget(const at::Tensor& tensor) { buffers_.erase(intercept::storage_of(tensor)); }
  [[nodiscard]] bool holds(const at::Tensor& tensor) const {
    return buffers_.contains(intercept::storage_of(tensor));
  }

  /// For another sweep. It shares all tensors.
  [[nodiscard]] Tape copy() const;

  /// Null if the tape does not know the twin's present values.
  [[nodiscard]] std::shared_ptr<Buffer> buffer_of(const perturb::Twin& twin) const;
  /// What it holds, and what a sweep may add.
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }
  /// The position of the next kernel.
  [[nodiscard]] std::size_t end() const { return added_; }

  std::deque<TapedKernel> kernels;

 private:
  at::Tensor snapshot(const at::Tensor& tensor);
  at::Tensor snapshot_on_host(const at::Tensor& tensor);
  std::shared_ptr<Buffer> known_buffer(const at::Tensor& real, const perturb::Twin* twin) const;
  std::shared_ptr<Buffer> add_buffer(const at::Tensor& real, const perturb::TwinRef& twin);
  TapedKernel::Input input_of(const intercept::Replay& replay, const perturb::TwinRun& run,
                              std::size_t index);
  Access result_of(const perturb::CheckedCall& checked, const perturb::ResultPair& pair);
  void record_results(TapedKernel& kernel, const perturb::CheckedCall& checked, const perturb::TwinRun& run);
  void drop_dead_ends();

  struct Snapshot {
    c10::weak_intrusive_ptr<c10::StorageImpl> copy;
  };

  Use use_;
  std::unordered_map<const c10::StorageImpl*, std::shared_ptr<Buffer>> buffers_;
  intercept::StorageTable<Snapshot> snapshots_;  // a weight is used in forward and in backward
  std::unordered_map<const perturb::CheckedCall*, std::vector<TapedKernel::Input>> begun_;
  std::int64_t bytes_ = 0;
  std::size_t added_;
  std::int64_t counted_ = 0;  // of bytes_, to some kernel
  std::int64_t next_pruning_ = 1 << 22;
};

}  // namespace freebench::grad
