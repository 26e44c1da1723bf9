// The kernels of one forward, kept so that they can run again in float64 on other inputs. The user's own code
// does not run again, so its side effects and its draws happen once.
#pragma once

#include <span>
#include <unordered_map>

#include "intercept/replay.h"
#include "perturb/shadow/shadow.h"

namespace freebench::grad {

/// Use it within Shadow::exclusively.
class ForwardTape {
 public:
  /// A tensor, as a part of one of the tape's flat buffers.
  struct View {
    std::size_t buffer;
    at::DimVector sizes;
    at::DimVector strides;
    std::int64_t offset;

    [[nodiscard]] at::Tensor of(std::span<const at::Tensor> buffers) const;
  };

  explicit ForwardTape(perturb::Shadow& shadow) : shadow_(shadow) {}

  /// Where a floating tensor lies. What the tape has not made itself is copied now.
  View view_of(const at::Tensor& tensor);

  /// Before and after the real call of a kernel.
  void will_run(const intercept::Replay& replay);
  void ran(const intercept::Replay& replay, std::span<const at::Tensor> results);
  /// A call that the tape does not hold has written this.
  void forget(const at::Tensor& tensor) { known_.erase(intercept::storage_of(tensor)); }

  /// The program has taken its values out of torch, and may bring them back.
  void is_read(const at::Tensor& tensor) {
    is_whole = is_whole && !known_.contains(intercept::storage_of(tensor));
  }

  /// The buffers as forward found them; undefined for those that it made.
  [[nodiscard]] const std::vector<at::Tensor>& start() const { return start_; }
  /// The buffers when it has run from `start`. Throws Skipped.
  [[nodiscard]] std::vector<at::Tensor> run(std::vector<at::Tensor> start) const;

  bool is_whole = true;    ///< no value has gone round it
  bool has_steps = false;  ///< see rules::DirectionalDerivatives
  const Precision* precision = nullptr;

 private:
  struct Known {
    std::size_t buffer;
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // so that its address is not reused
    at::ScalarType dtype;
  };
  struct Kernel {
    intercept::Replay replay;  // it holds only the operands without a view
    std::vector<std::optional<View>> operands;
    std::vector<std::pair<std::size_t, View>> results;
  };

  View add_buffer(const at::Tensor& tensor, at::Tensor values);

  perturb::Shadow& shadow_;
  std::unordered_map<const c10::StorageImpl*, Known> known_;
  std::vector<at::Tensor> start_;
  std::vector<std::int64_t> lengths_;
  std::vector<Kernel> kernels_;
  std::unordered_map<const intercept::Replay*, Kernel> begun_;
  std::int64_t bytes_ = 0;
};

}  // namespace freebench::grad
