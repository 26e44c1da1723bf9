// The checker for perturb "shadow".
#include "report/attempt.h"
#include "session/checker.h"
#include "session/shadowed_call.h"

namespace freebench {
namespace {

using intercept::Interest;

class Shadowed final : public Checker {
 public:
  explicit Shadowed(std::shared_ptr<Context> context)
      : context_(std::move(context)), ledger_(context_->ledger), state_(*context_) {}

  Interest interest_in(const intercept::Operator& op) override {
    if (context_->step_is_selected() && (op.skip == Skip::kCollective || state_.collectives.need(op)))
      return Interest::kCall;
    // Until a call is selected there are no twins to look after, and no backward calls that take its name.
    const bool is_idle = !state_.shadow.fixes && !context_->is_engaged();
    std::optional<Skip> skip = only_passes(op) ? op.skip : std::nullopt;
    if (is_idle && !context_->step_is_selected()) skip = context_->step_skip();
    if (is_idle && !skip) skip = context_->excludes(op);
    if (!skip) {
      if (has_passed_unnamed_.exchange(false)) context_->locator.disown_nodes();
      return Interest::kCall;
    }
    ledger_.skipped(*skip);
    if (!is_idle || (context_->step_is_selected() && !context_->excludes(op))) return Interest::kNodes;
    has_passed_unnamed_.store(true, std::memory_order_relaxed);
    return Interest::kNone;
  }

  /// Views make nodes too, and their backward may sum.
  void made_nodes(const intercept::Operator& op) noexcept override {
    Outcome unused;
    attempt(unused, *op.name, [&] {
      Label label = context_->label(op);
      context_->locator.name(label, op);
      if (label.stage == Stage::kForward) context_->locator.claim_nodes(label, op);
    });
  }

  void on_call(intercept::Call& call) override {
    ShadowedCall kernels(state_, call.op());
    attempt(*kernels.outcome, *call.op().name, [&] { kernels.begin(call); });
    try {
      kernels.run(call, /*is_internal=*/false);
    } catch (...) {
      ledger_.skipped(Skip::kRaised);
      throw;
    }
    const std::string& name = *call.op().name;
    attempt(*kernels.outcome, name, [&] { kernels.end(call); });
    if (!kernels.kept) return count(kernels.label, name, *kernels.outcome);
    state_.aside([&] {
      state_.shadow.agenda.then(name, [this, &name, label = kernels.label, outcome = kernels.kept] {
        count(label, name, *outcome);
      });
    });
  }

  void exclusively(const std::function<void()>& work) override {
    const auto lock = lock_politely(state_.mutex, *context_->host);
    work();
  }

  at::Tensor wide_value(const at::Tensor& tensor) override {
    at::Tensor value;
    state_.aside([&] {
      const shadow::TwinRef twin = intercept::obstacle(tensor) ? nullptr : state_.shadow.twins.find(tensor);
      value = (twin ? twin->view_for(tensor) : tensor).clone();
    });
    return value;
  }

  void end_step() override {
    state_.slopes.end_step(state_.probes_per_step());
    state_.collectives.end_step();
    const auto lock = lock_politely(state_.mutex, *context_->host);
    state_.shadow.sampler.allow(state_.probes_per_step());
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    if (state_.in_backward.exchange(false)) state_.shadow.end_backward();
    state_.shadow.end_step();
  }

 private:
  void count(const Label& label, const std::string& op, const Outcome& outcome) {
    if (label.op != nullptr) ledger_.called(label);
    if (outcome.failure) {
      ledger_.failed(op, *outcome.failure);
    } else if (outcome.measured && !outcome.lost) {
      ledger_.checked(label, *outcome.measured);
      if (state_.shadow.fixes) ledger_.fixed(label, outcome.measured->dtype, outcome.measured->error);
    } else {
      ledger_.skipped(outcome.skip.value_or(Skip::kView));
    }
  }

  std::shared_ptr<Context> context_;
  Ledger& ledger_;
  ShadowState state_;
  std::atomic<bool> has_passed_unnamed_ = false;
};

}  // namespace

std::shared_ptr<Checker> make_shadow_checker(std::shared_ptr<Context> context) {
  return std::make_shared<Shadowed>(std::move(context));
}

}  // namespace freebench
