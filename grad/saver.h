// Keeps a call's inputs as they were, until backward brings the cotangents of its results.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <unordered_map>

#include "common/attempt.h"
#include "common/label.h"
#include "common/precision.h"
#include "intercept/replay.h"

namespace freebench::grad {

struct SavedCall {
  Label label;  ///< with the forward call's count and place
  intercept::Replay replay;
  const Precision* precision;
};

/// Inputs are held by reference, and copied only when the program is about to overwrite them. They are let go
/// when backward has passed, when the graph dies, or when the step ends, whichever comes first. Safe to use
/// from several threads; call it within an InternalOpsGuard.
class Saver {
 public:
  /// Runs within an InternalOpsGuard and an attempt(). There is one cotangent per result, undefined where
  /// none arrived.
  using OnBackward = std::function<void(SavedCall&, std::span<const at::Tensor> cotangents)>;

  Saver(SkipCounter& counter, bool on_host, OnBackward on_backward);

  /// Hooks the nodes of `results` that the call made; `first_node` is the sequence number from just before
  /// it. Returns false if there are none.
  bool save(Label label, const intercept::Replay& replay, std::span<const at::Tensor> results,
            std::uint64_t first_node);

  /// Must precede every call that writes. It needs no guard.
  void before_write(const intercept::Call& call);

  /// Disarms all hooks. A graph that is still waiting for its backward counts as skipped.
  void end_step();

 private:
  struct Held;
  struct Trigger;
  class Hook;

  void arrive(Trigger& trigger, std::span<const at::Tensor> gradients);
  void forget_the_dead();

  SkipCounter& counter_;
  bool on_host_;
  OnBackward on_backward_;
  std::atomic<bool> has_saved_ = false;
  std::mutex mutex_;
  std::vector<std::weak_ptr<Trigger>> triggers_;
  std::unordered_multimap<const c10::StorageImpl*, std::weak_ptr<Held>> readers_;
  std::size_t next_cleaning_ = 1024;
};

}  // namespace freebench::grad
