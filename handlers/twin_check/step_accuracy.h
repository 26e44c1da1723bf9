// How far a step's loss, output and gradients are from their twins, which it has judged.
#pragma once

#include <set>

#include "handlers/judge/judge.h"
#include "rules/gradient_sum.h"
#include "rules/harm.h"
#include "rules/pending_findings.h"
#include "rules/step_error.h"

namespace freebench::handlers {

/// Adds a twin's error, unless the twin is no guide.
void add_to(rules::StepError& error, const rules::ErrorState& state);

/// The largest, for a report.
std::vector<ErrorShare> listed(const std::vector<rules::SiteShare>& sites);

/// Use it within Shadow::exclusively.
class StepAccuracy {
 public:
  StepAccuracy(Context& context, perturb::Shadow& shadow, rules::PendingFindings& pending, SinkJudge& judge)
      : context_(context), shadow_(shadow), pending_(pending), judge_(judge) {}

  /// After a kernel's second run.
  void ran(const perturb::CheckedCall& checked, const perturb::TwinRun& run);

  /// The twins could not follow the program, so the errors may be larger than they say. `why` is static text.
  void is_lower_bound(std::string_view why);
  /// The same, for what the later steps on a device have no time to look for.
  void stays_lower_bound(std::string_view why);
  /// If it is infinite, that is a finding wherever it comes from.
  void is_root(perturb::Twin& loss);
  /// See their namesakes in TwinObserver.
  void gradient_arrived(const at::Tensor& leaf);
  void gradient_handed_over(const perturb::TwinRef& twin, bool is_in_hook);
  void gradients_done(std::span<const perturb::TwinRef> gradients);
  /// For a trace: what is known so far, and what the front makes of the finished gradients.
  void describe(intercept::StepFacts& facts) const;
  void take_error_of_job(std::optional<double> error) {
    step_.error_of_job = error;
    step_.gaps.insert(new_gaps_.begin(), new_gaps_.end());
  }

  /// Once the queue is flushed.
  void end_step();
  /// After that, when the step's update has been judged and its findings are in the report.
  void report(std::optional<double> lost_update);

 private:
  using Error = rules::StepError;

  static constexpr const char* kSumOfPasses = "the sum of sharded gradients over backward passes";

  struct Gradient {
    std::string name;
    bool is_zero = false;  // in exact arithmetic
    Distance distance;     // with an infinite error if it is not finite
    std::weak_ptr<perturb::Twin> twin;
    std::shared_ptr<const rules::ErrorState> state;
    compare::Lazy<rules::Sample> real_sample;
    compare::Lazy<rules::Sample> wide_sample;
    const void* parameter = nullptr;
    std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage;
    bool is_handed_over = false;
    std::vector<Sink::Part> parts;          // of one that is, for the replays
    std::optional<rules::GradientSum> sum;  // over the passes that have handed it over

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
    std::vector<Gradient> of_this_pass;
    std::vector<Gradient> of_last_pass;  // if they have no names
    Explained explained;
    const Precision* wide = nullptr;
    std::map<const Place*, std::shared_ptr<const rules::ErrorState>> non_finite_losses;  // by their origin
    std::unordered_set<const void*> handed_over;  // the parameters, in this pass
    std::optional<double> error_of_job;
    bool has_handed_over = false;
    bool sums_passes = false;      // of gradients that were handed over
    bool adds_in_16_bits = false;  // since the first was
    bool has_run_backward = false;
    bool is_quantized = false;
  };

  void note_results(const perturb::CheckedCall& checked);
  void settle_output();
  void note_if_not_finite(std::shared_ptr<const rules::ErrorState> loss);
  void measure_rest_of_output();
  void end_forward();
  void note_backward(const perturb::CheckedCall& checked);
  [[nodiscard]] const std::string* name_of_leaf(const c10::TensorImpl* leaf) const;

  /// `part` is null for all of the storage.
  void measure(const perturb::TwinRef& twin, Gradient gradient, const perturb::LeafGradient* part = nullptr);
  void enter(Gradient gradient, const Distance& distance, const rules::ErrorState& state);
  void add_earlier_passes(Gradient& now, const Gradient& before);
  [[nodiscard]] Error whole_gradient() const;
  void judge_gradients();
  void blame_bias(std::vector<Sink> parts, std::span<const std::string> names);
  [[nodiscard]] std::vector<rules::SampledGradient> sampled_gradients() const;
  std::optional<Sink> sink_of_output();
  void take(Explained explained);
  [[nodiscard]] Accuracy entry() const;

  Context& context_;
  perturb::Shadow& shadow_;
  rules::PendingFindings& pending_;
  SinkJudge& judge_;
  Step step_;

  /// A stack may show a parameter only while it is in use. The name is empty for a leaf that is none.
  std::unordered_map<const c10::TensorImpl*, std::pair<intercept::WeakTensor, std::string>> names_;
  rules::HarmForecast forecast_;
  double last_floor_ = 0;
  Latest loss_;
  std::optional<rules::Kernel> loss_kernel_;
  Latest output_;
  std::vector<Latest> of_last_call_;  // whether the program gets them shows only when the call has ended
  std::pair<const std::string*, std::int64_t> last_call_;
  std::set<std::string_view> new_gaps_;  // an optimizer's do not count
  std::set<std::string_view> lasting_gaps_;
  bool has_seen_module_ = false;
  bool has_seen_backward_ = false;
};

}  // namespace freebench::handlers
