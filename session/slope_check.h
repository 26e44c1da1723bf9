// For a sample of calls: is the backward the derivative of the forward? A twin shares a wrong formula.
#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "grad/saver.h"
#include "session/context.h"
#include "shadow/probes.h"

namespace freebench {

/// Safe to use from several threads.
class SlopeCheck {
 public:
  SlopeCheck(Context& context, std::int64_t allowance, std::function<void(shadow::Cause)> report);

  /// Must precede every call that writes.
  void before_write(const intercept::Call& call);

  /// Before the real call, in the program's own modes. Null unless the call is chosen.
  std::unique_ptr<intercept::Replay> begin(const intercept::Call& call, const Label& label);

  /// After it. The check is made when backward brings the call's real cotangents.
  void end(const intercept::Call& call, Label label, intercept::Replay replay, std::uint64_t first_node);

  /// `allowance` is how many calls the next step may check.
  void end_step(std::int64_t allowance);

 private:
  void check(const grad::SavedCall& call, std::span<const at::Tensor> cotangents);

  Context& context_;
  std::function<void(shadow::Cause)> report_;
  std::mutex mutex_;
  shadow::Sampler sampler_;
  grad::Saver saver_;
  std::atomic<bool> has_saved_ = false;
};

}  // namespace freebench
