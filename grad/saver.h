// Keeps a call's inputs as they were, until backward brings the cotangents of its results.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <unordered_map>

#include "compare/precision.h"
#include "intercept/replay.h"
#include "report/ledger.h"

namespace freebench::grad {

struct SavedCall {
  Label label;  ///< with the forward call's count and place
  intercept::Replay replay;
  const compare::Precision* precision;
};

/// Inputs are held by reference, and copied only when the program is about to overwrite them. They are let go
/// when backward has passed, when the graph dies, or when the step ends, whichever comes first. Safe to use
/// from several threads; call it within an Aside.
class Saver {
 public:
  /// Runs within an Aside and an attempt(). There is one cotangent per result, undefined where none arrived.
  using OnBackward = std::function<void(const SavedCall&, std::span<const at::Tensor> cotangents)>;

  Saver(Ledger& ledger, bool on_host, OnBackward on_backward);

  /// Hooks the nodes of `results` that the call made; `first_node` is the sequence number from just before
  /// it. Returns false if there are none.
  bool save(SavedCall call, std::span<const at::Tensor> results, std::uint64_t first_node);

  /// Must precede every call that writes.
  void before_write(const intercept::Call& call);

  /// Disarms all hooks. A graph that is still waiting for its backward counts as skipped.
  void end_step();

 private:
  struct Held;
  struct Trigger;
  class Hook;

  void arrive(Trigger& trigger, std::span<const at::Tensor> gradients);
  void forget_the_dead();

  Ledger& ledger_;
  bool on_host_;
  OnBackward on_backward_;
  std::mutex mutex_;
  std::vector<std::weak_ptr<Trigger>> triggers_;
  std::unordered_multimap<const c10::StorageImpl*, std::weak_ptr<Held>> readers_;
  std::size_t next_cleaning_ = 1024;
};

}  // namespace freebench::grad
