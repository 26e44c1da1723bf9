// How far a step's loss, output and gradients are from their twins, and where that comes from.
#pragma once

#include <set>

#include "grad/tape.h"
#include "handlers/context.h"
#include "rules/pending_findings.h"
#include "rules/shares.h"
#include "rules/step_error.h"
#include "rules/usual_size.h"

namespace freebench::handlers {

/// Use it within Shadow::exclusively.
class StepAccuracy {
 public:
  StepAccuracy(Context& context, perturb::Shadow& shadow, rules::PendingFindings& pending);

  /// Before a kernel's real call.
  void will_run(const perturb::CheckedCall& checked, const perturb::TwinRun& run);
  /// After its second run, and before any twin of it is given up.
  void ran(const perturb::CheckedCall& checked, const perturb::TwinRun& run);

  /// The twins could not follow the program, so the errors may be larger than they say. `why` is static text.
  void is_lower_bound(std::string_view why);
  /// The same, for what the later steps on a device have no time to look for.
  void stays_lower_bound(std::string_view why);
  /// Memory is short, so the run that is kept for shares goes too.
  void twins_were_dropped();
  /// If it is infinite, that is a finding wherever it comes from.
  void is_root(perturb::Twin& loss);
  void gradients_done(std::span<const perturb::TwinRef> gradients);
  /// Once the queue is flushed.
  void end_step();

 private:
  using Error = rules::StepError;

  struct Gradient {
    std::string name;
    bool is_zero = false;  // in exact arithmetic
    Distance distance;     // with an infinite error if it is not finite
    std::weak_ptr<perturb::Twin> twin;

    [[nodiscard]] std::optional<double> error() const { return rules::step_error({&distance, 1}).relative(); }
  };
  /// The last of its sort that forward has made.
  struct Latest {
    std::weak_ptr<perturb::Twin> twin;
    std::shared_ptr<const rules::ErrorState> state;
  };
  struct Step {
    Error loss;
    Error output;
    Error unnamed;                               // the gradients of no known parameter
    std::map<const void*, Gradient> parameters;  // as the last backward pass left each
    std::optional<Gradient> worst_unnamed;
    const Precision* precision = nullptr;
    std::set<std::string_view> gaps;
    std::vector<rules::SiteShare> shares;
    const Precision* format = nullptr;  // the coarsest on the way to a gradient, which may be a quantised one
    const Precision* wide = nullptr;
    std::map<const Place*, std::shared_ptr<const rules::ErrorState>> infinite_losses;  // by their origin
    bool has_run_backward = false;
  };

  void note_results(const perturb::CheckedCall& checked);
  void settle_output();
  void note_if_infinite(std::shared_ptr<const rules::ErrorState> loss);
  void measure_rest_of_output();
  void end_forward();
  void measure(const perturb::TwinRef& twin, const void* parameter, std::string name);
  [[nodiscard]] Error whole_gradient() const;
  /// 1, or less if the gradient has shrunk as the model converged: errors are then judged on its usual size.
  [[nodiscard]] double shrinking() const;
  [[nodiscard]] bool calls_for_shares(std::optional<double> error) const;
  void explain(std::span<const perturb::TwinRef> twins, std::optional<double> error);
  [[nodiscard]] const Gradient* far_off_gradient() const;
  void explain_far_off_gradient();
  std::vector<rules::SiteShare> shares_of(grad::Tape tape, std::span<const perturb::TwinRef> twins);
  [[nodiscard]] Accuracy entry() const;
  [[nodiscard]] bool is_quantized() const { return step_.format != nullptr && step_.format->is_quantized(); }

  Context& context_;
  perturb::Shadow& shadow_;
  rules::PendingFindings& pending_;
  Step step_;
  Latest loss_;
  std::optional<rules::Kernel> loss_kernel_;
  Latest output_;
  std::vector<Latest> of_last_call_;  // whether the program gets them shows only when the call has ended
  std::pair<const std::string*, std::int64_t> last_call_;
  std::set<std::string_view> new_gaps_;  // an optimizer's do not count
  std::set<std::string_view> lasting_gaps_;
  bool has_seen_module_ = false;
  bool has_seen_backward_ = false;

  std::optional<grad::Tape> tape_;
  bool tape_did_not_fit_ = false;  // then it would not next time either
  rules::UsualSize usual_gradient_;
  double explained_error_ = 0;
  double explained_parameter_error_ = 0;
};

}  // namespace freebench::handlers
