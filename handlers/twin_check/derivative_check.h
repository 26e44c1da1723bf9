// For a sample of calls: is the backward the derivative of the forward? A twin shares a wrong formula.
#pragma once

#include "grad/saver.h"
#include "handlers/handler.h"
#include "perturb/probes.h"
#include "perturb/shadow/shadow.h"

namespace freebench::handlers {

/// Safe to use from several threads.
class DerivativeCheck {
 public:
  /// `handler` gets the faults.
  DerivativeCheck(Context& context, perturb::Shadow& shadow, Handler& handler);

  /// Before the real call, in the program's own modes. Null unless the call is chosen; the caller then saves
  /// it.
  std::unique_ptr<intercept::Replay> choose(const intercept::Call& call, const Label& label);
  /// After it. One whose check would not fit the memory limit is counted instead.
  void save(const Label& label, const intercept::Replay& replay, std::span<const at::Tensor> results,
            std::uint64_t first_node);
  void end_step();

  grad::Saver saver;

 private:
  void judge(const grad::SavedCall& call, std::span<const at::Tensor> cotangents);

  Context& context_;
  perturb::Shadow& shadow_;
  Handler& handler_;
  std::mutex mutex_;
  perturb::Sampler sampler_;
  std::int64_t saved_bytes_ = 0;  // in this step
};

}  // namespace freebench::handlers
