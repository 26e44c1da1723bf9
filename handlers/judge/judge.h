// Collects a step's sinks, and has each judged. See Note [Judged at the sinks].
#pragma once

#include "handlers/judge/constants_check.h"
#include "handlers/judge/culprits.h"
#include "handlers/judge/step_tape.h"

namespace freebench::handlers {

/// What is known of the error that a step states.
struct Explained {
  double error = 0;
  std::optional<double> floor;
  std::vector<rules::SiteShare> shares;
  double from_branches = 0;
};

/// Use it within Shadow::exclusively. In a step that defers, call it through the queue.
class SinkJudge {
 public:
  SinkJudge(Context& context, perturb::Shadow& shadow, rules::PendingFindings& pending)
      : tape(context, shadow),
        constants(context, pending),
        context_(context),
        pending_(pending),
        samples_(shadow.samples),
        culprits_(context, pending) {}

  /// Whether a tensor with this state could be at fault as a sink.
  [[nodiscard]] bool is_suspect(const rules::ErrorState& state) const;
  /// It is judged when the step ends. `twin` is null if its tensors are gone.
  void add(const rules::ErrorState& state, perturb::Twin* twin, rules::Reach reach);
  /// Nothing if it has no error, or one that is not finite and so counts already.
  std::optional<Sink> gradient(const rules::ErrorState& state, perturb::Twin* twin);

  /// Whether the last replay has shown this parameter's gradient to be zero in exact arithmetic.
  [[nodiscard]] bool is_zero(const std::string& parameter) const;

  /// Those of one backward pass. A part that `is_judged` is judged by itself too.
  Explained judge_gradients(std::vector<Sink> parts);
  /// The sites' shares of a whole gradient's bias. Nothing in a step that defers; none if no replay can tell.
  std::optional<std::vector<rules::SiteShare>> blame_bias(const Sink& whole);
  /// `output` stands for the step if that has no backward pass.
  Explained end_step(std::optional<Sink> output);

  StepTape tape;
  ConstantsCheck constants;

 private:
  /// What the last replays have shown of a sink.
  struct Known {
    double floor = 0;  // a distance
    double norm = 0;
    double error = 0;  // the largest that was examined
    Culprits::Ref culprit;
    std::int64_t due = 0;  // the step in which it is examined again, however small its error is
    std::int64_t wait = 1;
    bool is_zero = false;
  };

  /// The first sink stands for the step if `is_first_stated`.
  Explained judge(std::vector<Sink> sinks, bool is_first_stated);
  void choose_tolerance(Sink& sink) const;
  [[nodiscard]] const Known* recent(const Sink& sink) const;
  void guess_floor(Sink& sink);
  void find_floors(Inquiry& inquiry, std::vector<Sink>& sinks, bool is_first_stated);
  /// For a fault that is new. Null if the replays excuse it.
  Culprits::Ref examine(Inquiry& inquiry, Sink& sink, Explained* stated);
  /// Returns whether it is at fault.
  bool decide(Inquiry& inquiry, Sink& sink, Explained* stated);
  void explain(Inquiry& inquiry, const Sink& sink, Explained& stated);

  Context& context_;
  rules::PendingFindings& pending_;
  perturb::Samples& samples_;
  Culprits culprits_;
  std::map<Sink::Key, Sink> waiting_;  // the worst of each
  std::map<Sink::Key, Known> known_;
  std::set<Sink::Key> measured_;                   // in this judgement
  std::optional<double> last_floor_;               // of a step; relative
  std::optional<rules::SinkError> last_gradient_;  // of this step
  int backward_passes_ = 0;
  double explained_error_ = 0;
  std::int64_t step_ = 0;
  bool has_backward_ = false;
  bool has_fault_ = false;  // in this step, and no minor one
  bool has_spread_part_ = false;
  bool lacked_tape_ = false;
  bool lacked_update_ = false;  // the error came from before its sample was taken
};

}  // namespace freebench::handlers
