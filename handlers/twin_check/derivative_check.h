// For a sample of calls: is the backward the derivative of the forward? A twin shares a wrong formula.
#pragma once

#include "grad/saver.h"
#include "handlers/handler.h"
#include "perturb/probes.h"

namespace freebench::handlers {

/// Safe to use from several threads.
class DerivativeCheck {
 public:
  /// `handler` gets the faults.
  DerivativeCheck(Context& context, Handler& handler);

  /// Before the real call, in the program's own modes. Null unless the call is chosen; the caller then saves
  /// it.
  std::unique_ptr<intercept::Replay> choose(const intercept::Call& call, const Label& label);
  void end_step();

  grad::Saver saver;

 private:
  void judge(const grad::SavedCall& call, std::span<const at::Tensor> cotangents);

  Context& context_;
  Handler& handler_;
  std::mutex mutex_;
  perturb::Sampler sampler_;
};

}  // namespace freebench::handlers
