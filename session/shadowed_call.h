// Note [The shadow works on kernels]
// The hook sees calls as users know them, and findings are named after those. But the twins follow the
// kernels within each call: autocast's casts and a composite's parts. So whatever autograd saves has a twin,
// and backward is as wide as forward.
#pragma once

#include "session/shadow_state.h"

namespace freebench {

/// What became of the kernels of one call. The call counts by the gravest.
struct Outcome {
  void skipped(Skip reason) {
    const auto is_routine = [](Skip each) { return each <= Skip::kNotFloating; };
    if (!skip || (is_routine(*skip) && !is_routine(reason))) skip = reason;
    lost = lost || !is_routine(reason);
  }
  void include(const Measurement& kernel) {
    if (measured) {
      measured->include(kernel);
    } else {
      measured = kernel;
    }
  }
  void failed(const std::string& /*op*/, std::string_view what) { failure = what; }

  std::optional<Measurement> measured;  // set once a kernel was checked
  std::optional<Skip> skip;
  bool lost = false;  // a kernel that computes was skipped
  std::optional<std::string> failure;
};

/// Whether no call of the operator can matter to a twin.
bool only_passes(const intercept::Operator& op);

/// One call of the program's, and the listener for the kernels within it.
class ShadowedCall final : public intercept::Listener {
 public:
  ShadowedCall(ShadowState& state, const intercept::Operator& op);

  intercept::Interest interest_in(const intercept::Operator& op) override;
  void on_call(intercept::Call& call) override;
  void begin(const intercept::Call& call);
  void run(intercept::Call& call, bool is_internal);
  void end(const intercept::Call& call);

  Label label;
  Outcome* outcome = &own_outcome_;
  std::shared_ptr<Outcome> kept;  ///< the outcome, if the agenda is to finish it

 private:
  void note_reads(const intercept::Call& call);
  void communicate(intercept::Call& call);
  void pass(intercept::Call& call, Skip reason);
  /// An overflow is the scaler's doing only while it scales up.
  void note_scaler(const std::vector<c10::IValue>& arguments);
  void run_twice(intercept::Call& call, bool is_internal);
  /// The optimizer works outside every module, but the update of a module's weight belongs to that module.
  bool updates_chosen_weight(const intercept::Call& call);

  ShadowState& state_;
  Context& context_;
  const intercept::Operator& op_;
  const intercept::Operator* named_ = nullptr;  // the operator that `label` names
  std::optional<Skip> excluded_;
  bool is_for_weights_ = false;  // it is outside the filters, but for the weights that it updates
  bool is_composite_ = false;
  bool is_on_subclass_ = false;
  bool has_run_twice_ = false;
  Outcome own_outcome_;
  std::uint64_t first_node_ = 0;
  std::unique_ptr<intercept::Replay> slope_;
};

}  // namespace freebench
