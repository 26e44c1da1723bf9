// Notices values that leave PyTorch's operators and come back, and so have lost their twins on the way.
#pragma once

#include <set>

#include "handlers/twin_check/step_accuracy.h"

namespace freebench::handlers {

/// Use it within Shadow::exclusively.
class Detours {
 public:
  Detours(Context& context, StepAccuracy& accuracy) : context_(context), accuracy_(accuracy) {}

  /// The program reads floating values that have a twin.
  void is_read(const at::Tensor& tensor);
  /// It makes a tensor from an array or a list.
  void is_given(const at::Tensor& tensor);
  /// A kernel reads a floating tensor that has no twin.
  void is_taken_as_exact(const at::Tensor& tensor);
  void was_written_unseen();
  /// See Session::update_begins.
  void update_begins(std::span<const at::Tensor> weights, perturb::Shadow& shadow);

  /// Before the step's last read from a device.
  void end_update(const perturb::Shadow& shadow);

  void end_step();

 private:
  [[nodiscard]] bool is_in_model() const;

  Context& context_;
  StepAccuracy& accuracy_;
  std::set<std::int64_t> sizes_read_;
  std::set<std::size_t> values_read_;  // hashes, of those on the host
  bool has_read_in_model_ = false;
  std::vector<std::pair<intercept::WeakTensor, compare::Lazy<rules::Sample>>> before_update_;
};

}  // namespace freebench::handlers
