// The leaves to which a step's backward passes have given gradients. It keeps none of them alive.
#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>
#include <unordered_map>
#include <vector>

#include "common/operator.h"
#include "intercept/graph.h"

namespace freebench::intercept {

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

/// Safe to use from several threads.
class Leaves {
 public:
  /// For each call. Returns whether it may be the one that sets a gradient.
  bool note(const Operator& op) {
    const at::Tensor* leaf = op.is(Family::kSetsGradient) ? accumulating_leaf() : nullptr;
    if (leaf == nullptr) return false;
    const std::scoped_lock lock(mutex_);
    if (leaves_.size() >= next_cleaning_) {
      std::erase_if(leaves_, [](const auto& each) { return each.second.expired(); });
      next_cleaning_ = (2 * leaves_.size()) + 256;
    }
    leaves_.try_emplace(leaf->unsafeGetTensorImpl(), leaf->getIntrusivePtr());
    return true;
  }

  /// It may need the host's lock.
  [[nodiscard]] std::vector<at::Tensor> alive() const {
    std::unique_lock lock(mutex_);
    const auto known = leaves_;
    lock.unlock();
    std::vector<at::Tensor> tensors;
    for (const auto& [address, leaf] : known) {  // NOLINT(*-iteration-order): any will do
      if (auto held = leaf.lock()) tensors.emplace_back(std::move(held));
    }
    return tensors;
  }

  void begin_step() {
    const std::scoped_lock lock(mutex_);
    leaves_.clear();
  }

 private:
  mutable std::mutex mutex_;
  std::unordered_map<const c10::TensorImpl*, WeakTensor> leaves_;
  std::size_t next_cleaning_ = 0;
};

}  // namespace freebench::intercept
