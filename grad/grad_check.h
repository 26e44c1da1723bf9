// For a sample of calls: is the backward the derivative of the forward? A twin shares a wrong formula.
#pragma once

#include "grad/saver.h"
#include "perturb/probes.h"

namespace freebench::grad {

/// Chooses the calls. Safe to use from several threads.
class GradCheck {
 public:
  explicit GradCheck(const Options& options) : sampler_(options) {}

  /// Before the real call, in the program's own modes. Null unless the call is chosen.
  std::unique_ptr<intercept::Replay> choose(const intercept::Call& call, const Label& label);

  void end_step() {
    const std::scoped_lock lock(mutex_);
    sampler_.end_step();
  }

 private:
  std::mutex mutex_;
  perturb::Sampler sampler_;
};

/// The error of a call's float64 vjp against a central difference along one random direction, relative to the
/// terms of either. Nothing if the call is not smooth or not measurable there.
std::optional<double> gradient_error(const intercept::Replay& replay, std::span<const at::Tensor> cotangents);

}  // namespace freebench::grad
