// Handler "check" with the shadow: follows errors from twin to twin, and hands the sinks to the judge.
#pragma once

#include "handlers/twin_check/detours.h"
#include "handlers/twin_check/error_states.h"
#include "handlers/twin_check/function_check.h"
#include "handlers/twin_check/kernel_errors.h"
#include "handlers/twin_check/step_accuracy.h"
#include "handlers/twin_handler.h"
#include "perturb/probes.h"
#include "rules/one_sided.h"

namespace freebench::handlers {

class TwinCheck final : public TwinHandler {
 public:
  TwinCheck(Context& context, perturb::Shadow& shadow);

  Judge before(CheckedCall& checked, perturb::TwinRun& run) override;
  std::shared_ptr<intercept::BackwardCheck> check_backward(
      const Label& label, const Operator& op, const intercept::BackwardCheck::Function& function) override;
  void passed(const intercept::Call& call) override;
  void update_begins(std::span<const at::Tensor> weights) override {
    if (!substitutes_) detours_.update_begins(weights, shadow_);
  }
  intercept::Collectives::OnArrival cross(const intercept::Transfer& transfer, const Label& label) override;
  void trace_step() override;
  void end_step() override;

 private:
  friend class KernelCheck;

  /// The site under which a cause that grew somewhere was reported.
  struct Reported {
    Label label;
    double error;
    bool is_explained;
  };

  void report_once(const rules::Cause& cause, Verdict verdict);

  compare::Lazy<double> error_of(const at::Tensor& tensor) override;
  void flag(const Label& label, const Operator& op, const Precision& precision,
            const Verdict& verdict) override {
    pending_.add_verdict(label, op, precision, verdict);
  }

  void is_read(const at::Tensor& tensor, perturb::Twin* twin) override;
  void is_measured(perturb::Twin& twin, bool if_magnitude) override;
  void gradient_arrived(const at::Tensor& leaf) override { accuracy_.gradient_arrived(leaf); }
  void gradient_handed_over(const perturb::TwinRef& gradient, bool is_in_hook) override;
  void gradient_sent(perturb::Twin& gradient) override;
  void values_sent(perturb::Twin& twin) override;
  void escapes(perturb::Twin& twin) override;
  void gradients_done(std::span<const perturb::TwinRef> gradients) override;
  void gradients_summed_over_ranks() override;
  void scaler_checked(const at::Tensor& skips) override;
  void scaler_updated() override;
  void dropped(std::int64_t twins) override;
  void not_followed(perturb::Twin& choices) override;
  void may_be_stale(perturb::Twin& twin, const compare::Lazy<bool>& is_stale) override;
  void on_gap(perturb::Gap gap) override;
  void copied(const CheckedCall& copy, const perturb::TwinRef& source,
              const perturb::TwinRef& target) override;
  void sampled(perturb::Twin& whole, perturb::Twin& sample) override;
  void unpacked(perturb::Twin& twin, const perturb::PackedValues::Match& match) override;
  void is_given(const at::Tensor& tensor) override { detours_.is_given(tensor); }
  void is_root(perturb::Twin& loss) override { accuracy_.is_root(loss); }
  void lose_track();
  void add_sink(perturb::Twin& twin, rules::Reach reach);
  void add_kept_tensors();

  /// Under a trace the update has the twins of the gradients, and so no error of its own to judge.
  [[nodiscard]] bool judges_update() const { return !shadow_.keeps_gradients || !pending_.has_backward; }
  void look_for_discards();

  // For a trace.
  intercept::TraceHost::Sent twins_to_send(const intercept::Transfer& transfer,
                                           std::vector<std::shared_ptr<rules::ErrorState>>& states);
  void receive(const at::Tensor& real, const at::Tensor& values, const rules::Kernel& kernel,
               std::span<const std::shared_ptr<rules::ErrorState>> states);
  void note_data(const CheckedCall& checked);
  void note_draws(const at::Tensor& drawn);
  /// Lets an opaque call say where within it the fault lies.
  void explain(const rules::Cause& cause, Label& label, Verdict& verdict);

  bool substitutes_;
  rules::PendingFindings pending_;
  SinkJudge judge_;
  StepAccuracy accuracy_;
  Detours detours_{context_, accuracy_};
  Updates updates_;
  QuantizerCheck quantizers_;
  perturb::Sampler sampler_;
  rules::OneSidedErrors one_sided_;
  intercept::StepFacts facts_;
  std::vector<std::shared_ptr<FunctionCheck>> functions_;  // of this step
  std::atomic<bool> has_functions_ = false;
  std::map<std::pair<const std::string*, const Place*>, std::pair<Explanation, std::string>>
      explained_;  // with the script
  // By where it grew, and whether it is a note.
  std::map<std::tuple<const std::string*, Stage, const Place*, bool>, Reported> reported_;
};

}  // namespace freebench::handlers
