// A layer at work in one session.
#pragma once

#include <c10/util/FunctionRef.h>
#include <freebench/host.h>
#include <freebench/options.h>

#include "common/attempt.h"
#include "common/traits.h"
#include "compare/deferred_queue.h"
#include "intercept/internal_ops_guard.h"
#include "intercept/transfer.h"
#include "perturb/trial.h"

namespace freebench::perturb {

struct RunnerContext {
  const Options& options;
  HandlerTraits handler;
  Host& host;
  compare::DeferredQueue& queue;
  SkipCounter& counter;
};

/// By itself it runs nothing again. Safe to use from several threads.
class Runner {
 public:
  virtual ~Runner() = default;

  /// Runs freebench's own work, within an InternalOpsGuard. The next three are called within it.
  virtual void exclusively(c10::function_ref<void()> work) {
    const intercept::InternalOpsGuard internal;
    work();
  }
  /// Before the real call. Returns why there is to be no second run, or throws Skipped.
  virtual std::optional<Skip> prepare(Trial& /*trial*/) { return std::nullopt; }
  /// After it: why its results are of no use.
  virtual std::optional<Skip> rejects(const Trial& /*trial*/) { return std::nullopt; }
  /// Makes each second run, and calls `handle` when the trial has its pairs. Throws Skipped.
  virtual void run(Trial& /*trial*/, c10::function_ref<void()> handle) { handle(); }

  // The rest is for a layer that carries errors, which must hear of all that touches its values.

  /// Why it has no use for any call of the operator.
  [[nodiscard]] virtual std::optional<Skip> ignores(const Operator& op) const { return op.skip; }
  /// Whether it follows the kernels within the call instead of the call.
  [[nodiscard]] virtual bool looks_within(const intercept::Call& /*call*/) const { return false; }
  virtual bool updates_chosen_weight(const intercept::Call& /*call*/) { return false; }
  /// Around each call of the program's.
  virtual void call_begins() {}
  virtual void call_ends(const intercept::Call& /*call*/, bool /*made_nodes*/, bool /*looked_within*/) {}
  /// Before each call and each kernel.
  virtual void sees(const intercept::Call& /*call*/) {}
  /// Before one that runs only once. It may return work for after it.
  virtual std::function<void()> skips(const intercept::Call& /*call*/, Skip /*reason*/) { return nullptr; }
  /// After one whose second run came to nothing.
  virtual void abandon(const intercept::Replay& /*replay*/) {}
  /// These have new values, from code that it has not seen.
  virtual void forget(std::span<const at::Tensor> /*tensors*/) {}
  virtual void transfers(const intercept::Transfer& /*transfer*/) {}
  /// Within exclusively(). `judge` is the handler's end of the step.
  virtual void end_step(c10::function_ref<void()> judge) { judge(); }
  virtual at::Tensor wide_value(const at::Tensor& tensor) { return tensor.detach().clone(); }
};

/// A layer that carries errors from call to call, and so has a Runner of its own.
class CarryingLayer : public BuiltIn {
 public:
  using BuiltIn::BuiltIn;
  [[nodiscard]] virtual std::unique_ptr<Runner> start(const RunnerContext& context) const = 0;
};

/// For the layers that `perturb` names.
std::unique_ptr<Runner> make_runner(const RunnerContext& context);

}  // namespace freebench::perturb
