// The work on one kernel's tensors: probes, samples and reproducers. KernelErrors does the rest from numbers.
#pragma once

#include "handlers/twin_check/twin_check.h"
#include "perturb/shadow/twin_run.h"

namespace freebench::handlers {

/// Use it within Shadow::exclusively.
class KernelCheck {
 public:
  /// Before the real call.
  KernelCheck(TwinCheck& check, CheckedCall& checked, perturb::TwinRun& run);

  compare::Lazy<Measurement> judge();

 private:
  void keep_uninitialised();
  void prepare_probes();
  void probe_with_noise(std::vector<at::Tensor>& twins);
  void check_repeat(const at::Tensor& result);
  [[nodiscard]] std::shared_ptr<const CallSnapshot> snapshot() const;
  KernelErrors::Result observe(const ResultPair& pair);
  void leave_out_unwritten(ResultPair& pair) const;
  void judge_now(ResultPair& pair);
  void study(const rules::ErrorState& state, std::size_t result) const;
  void check_signs(const rules::ErrorState& state, const KernelErrors::Result& result);
  void check_chance();
  void substitute_constants();
  void check_axis();
  [[nodiscard]] bool follows_near_ties() const;

  TwinCheck& check_;
  CheckedCall& checked_;
  const intercept::Replay& replay_;
  perturb::TwinRun& run_;
  KernelErrors errors_;
  std::vector<at::Tensor> repeat_;      // for a sampled call: the real operands as they were
  std::vector<bool> is_uninitialised_;  // likewise
  bool is_sampled_ = false;
  bool may_repeat_ = false;
  std::vector<at::Tensor> noisy_;  // and the wide ones with noise
  bool is_moved_by_noise_ = false;
  std::shared_ptr<const perturb::WideConstants> constants_;
  grad::TapedKernel* taped_ = nullptr;
};

}  // namespace freebench::handlers
