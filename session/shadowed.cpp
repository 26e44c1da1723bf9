// The checker for perturb "shadow".
//
// Note [The shadow works on kernels]
// The hook sees calls as users know them, and findings are named after those. But the twins follow the
// kernels within each call: autocast's casts and a composite's parts. So whatever autograd saves has a twin,
// and backward is as wide as forward.
#include <ATen/core/LegacyTypeDispatch.h>

#include <mutex>
#include <thread>

#include "intercept/aside.h"
#include "intercept/side_effects.h"
#include "intercept/tensors.h"
#include "intercept/traverse.h"
#include "report/attempt.h"
#include "session/checker.h"
#include "session/reductions.h"
#include "session/slope_check.h"
#include "shadow/twin_run.h"

namespace freebench {
namespace {

using intercept::Call;
using intercept::Family;
using intercept::Interest;

/// With a budget, so that a checked step has a cost that can be planned for.
constexpr std::int64_t kProbesOnBudget = 2;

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
bool only_passes(const intercept::Operator& op) {
  return op.skip && op.skip != Skip::kSideEffects && op.skip != Skip::kCollective && !op.writes &&
         !op.is(Family::kComputedFactory) && !op.is(Family::kReads);
}

bool is_made_of_kernels(const Call& call) {
  const intercept::Operator& op = call.op();
  const bool is_on_cpu = call.keys().highestBackendKey() <= c10::BackendComponent::CPUBit;
  if (op.is(Family::kWhole) || (op.is(Family::kWholeOffCpu) && !is_on_cpu) ||
      call.keys().has(c10::DispatchKey::Python)) {
    return false;
  }
  return op.decomposes || call.keys().has_any(c10::autocast_dispatch_keyset);
}

class Shadowed final : public Checker {
 public:
  explicit Shadowed(std::shared_ptr<Context> context)
      : context_(std::move(context)),
        ledger_(context_->ledger),
        shadow_(context_->options, ledger_, context_->agenda, context_->reproducers,
                [this](const Place& line, const std::string& module) {
                  return context_->locator.within(line, module);
                }),
        slopes_(*context_, probes_per_step(),
                [this](shadow::Cause cause) { aside([&] { shadow_.tape.add(std::move(cause)); }); }) {
    shadow_.sampler.allow(probes_per_step());
  }

  Interest interest_in(const intercept::Operator& op) override {
    if (context_->step_is_selected() && (op.skip == Skip::kCollective || collectives_.need(op)))
      return Interest::kCall;
    // Until a call is selected there are no twins to look after, and no backward calls that take its name.
    const bool is_idle = !shadow_.fixes && !context_->is_engaged();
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

  void on_call(Call& call) override {
    Kernels kernels(*this, call.op());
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
    aside([&] {
      shadow_.agenda.then(name, [this, &name, label = kernels.label, outcome = kernels.kept] {
        count(label, name, *outcome);
      });
    });
  }

  void exclusively(const std::function<void()>& work) override {
    const auto lock = lock_politely(mutex_, *context_->host);
    work();
  }

  at::Tensor wide_value(const at::Tensor& tensor) override {
    at::Tensor value;
    aside([&] {
      const shadow::TwinRef twin = intercept::obstacle(tensor) ? nullptr : shadow_.twins.find(tensor);
      value = (twin ? twin->view_for(tensor) : tensor).clone();
    });
    return value;
  }

  void end_step() override {
    slopes_.end_step(probes_per_step());
    collectives_.end_step();
    const auto lock = lock_politely(mutex_, *context_->host);
    shadow_.sampler.allow(probes_per_step());
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    if (in_backward_.exchange(false)) shadow_.end_backward();
    shadow_.end_step();
  }

 private:
  /// One call of the program's, and the listener for the kernels within it.
  class Kernels final : public intercept::Listener {
   public:
    Kernels(Shadowed& checker, const intercept::Operator& op)
        : checker_(checker), context_(*checker.context_), op_(op) {
      if (context_.agenda.may_defer()) outcome = (kept = std::make_shared<Outcome>()).get();
    }

    Interest interest_in(const intercept::Operator& op) override {
      if (!only_passes(op)) return Interest::kCall;
      outcome->skipped(op.skip.value_or(Skip::kView));
      return Interest::kNone;
    }

    void on_call(Call& call) override { run(call, /*is_internal=*/!is_on_subclass_); }

    void begin(const Call& call) {
      // Backward is over when the thread that built its graph goes on, whatever other threads do meanwhile.
      if (intercept::running_node()) {
        checker_.in_backward_ = true;
      } else if (checker_.in_backward_ && checker_.graph_thread_ == std::this_thread::get_id() &&
                 checker_.in_backward_.exchange(false)) {
        checker_.aside([&] { shadow().end_backward(); });
      }
      if (op_.writes) checker_.slopes_.before_write(call);
      first_node_ = intercept::next_node().sequence;
      if (op_.skip && !op_.is(Family::kComputedFactory)) return;

      excluded_ = Skip::kFiltered;  // until it is known to be wanted
      label = context_.label(op_);
      named_ = context_.locator.name(label, op_);
      if (label.stage == Stage::kBackward && !context_.checks(Stage::kBackward)) {
        excluded_ = Skip::kOtherStage;
      } else if (context_.step_is_selected()) {
        excluded_ = context_.excludes(label);
        // Its forward call was let pass, so the filters must not take it for a call of the same name.
        const bool is_narrowed = !context_.options.ops.empty() || context_.depth() == Depth::kSuspects;
        if (!excluded_ && is_narrowed && named_ == &op_ && label.stage == Stage::kBackward &&
            context_.locator.runs_unclaimed_node())
          excluded_ = context_.options.ops.empty() ? Skip::kBudget : Skip::kFiltered;
        if (!excluded_ && !shadow().fixes) slope_ = checker_.slopes_.begin(call, label);
        is_for_weights_ = excluded_ == Skip::kFiltered && updates_chosen_weight(call);
        if (is_for_weights_) excluded_.reset();
      }
    }

    void run(Call& call, bool is_internal) {
      const intercept::Operator& op = call.op();
      const std::optional<Skip> skip = op.is(Family::kComputedFactory) ? std::nullopt : op.skip;
      checker_.collectives_.before_use(call);
      if (skip == Skip::kCollective) return communicate(call);
      if (op.is(Family::kReads)) note_reads(call);
      if (call.has_subclass() && (!skip || op.is(Family::kReads) || op.writes)) {
        is_on_subclass_ = true;  // the calls on the plain tensors within it are its kernels
        context_.host->within_subclass([&] { call.proceed(this); });
      } else if (skip || excluded_ || named_ == nullptr) {
        pass(call, skip ? *skip : excluded_.value_or(Skip::kFiltered));
      } else if (is_made_of_kernels(call)) {
        is_composite_ = true;
        call.proceed(this);
      } else {
        run_twice(call, is_internal);
      }
    }

    void end(const Call& call) {
      const bool made_nodes = intercept::next_node().sequence != first_node_;
      if (made_nodes && !intercept::running_node()) checker_.graph_thread_ = std::this_thread::get_id();
      if (label.place == nullptr && made_nodes)
        named_ = context_.locator.name(label = context_.label(op_), op_);
      if (label.place != nullptr && label.stage == Stage::kForward) context_.locator.claim_nodes(label, op_);
      if (!has_run_twice_ && is_on_subclass_ && !op_.skip && !outcome->skip)
        outcome->skipped(Skip::kSubclass);
      if (!has_run_twice_) return;
      if (is_composite_) {
        const auto lock = lock_politely(checker_.mutex_, *context_.host);
        for (const c10::IValue& result : call.values()) {
          intercept::for_each_tensor(result, [&](const at::Tensor& each) {
            if (shadow::Twin* twin = shadow().twins.peek(each)) twin->is_internal = false;
          });
        }
      }
      if (slope_) checker_.slopes_.end(call, label, std::move(*slope_), first_node_);
    }

    Label label;
    Outcome* outcome = &own_outcome_;
    std::shared_ptr<Outcome> kept;  // the outcome, if the agenda is to finish it

   private:
    shadow::Shadow& shadow() { return checker_.shadow_; }

    static void for_each_operand(const Call& call, const auto& visit) {
      for (std::size_t i = 0; i < call.values().size(); ++i) {
        intercept::for_each_tensor(call.values()[i],
                                   [&](const at::Tensor& each) { visit(call.op().arguments[i], each); });
      }
    }

    void note_reads(const Call& call) {
      attempt(*outcome, *call.op().name, [&] {
        checker_.aside(
            [&] { for_each_operand(call, [&](auto&, const at::Tensor& each) { shadow().read(each); }); });
      });
    }

    void communicate(Call& call) {
      outcome->skipped(Skip::kCollective);
      if (!call.op().is(Family::kTransfers)) {  // it sends copies, which have no twins
        attempt(*outcome, *call.op().name, [&] {
          checker_.aside([&] {
            for_each_operand(
                call, [&](auto&, const at::Tensor& each) { shadow().transfer({&each, 1}, {}, false); });
          });
        });
      }
      checker_.collectives_.proceed(call);
    }

    void pass(Call& call, Skip reason) {
      outcome->skipped(reason);
      const intercept::Operator& op = call.op();
      const bool loses_trail =
          reason == Skip::kFiltered || reason == Skip::kBudget || reason == Skip::kSideEffects;
      const bool unscales = *op.name == "aten._amp_foreach_non_finite_check_and_unscale_";
      std::vector<c10::IValue> scaler;
      if (unscales) scaler.assign(call.values().begin(), call.values().end());
      if ((op.writes && reason != Skip::kView) || loses_trail) {
        attempt(*outcome, *op.name, [&] {
          checker_.aside([&] {
            for_each_operand(call, [&](auto& argument, const at::Tensor& each) {
              shadow().bypass(argument, each, loses_trail);
            });
            if (*op.name == "aten._amp_update_scale_")
              shadow().agenda.then(*op.name, [&tape = shadow().tape] { tape.scaler_updated(); });
          });
        });
      }
      call.proceed();
      if (unscales) attempt(*outcome, *op.name, [&] { checker_.aside([&] { note_scaler(scaler); }); });
    }

    /// An overflow is the scaler's doing only while it scales up.
    void note_scaler(const std::vector<c10::IValue>& arguments) {
      Agenda& agenda = shadow().agenda;
      const at::Tensor skips = arguments[1].toTensor().gt(0).logical_and(arguments[2].toTensor().lt(1));
      const auto is_set = [](std::span<const double> numbers) { return numbers[0] != 0; };
      agenda.then(*op_.name, [&tape = shadow().tape,
                              found = compare::Readout::fetch<bool>(agenda.readout(), skips, is_set)] {
        if (*found) tape.scaler_skips();
      });
    }

    void run_twice(Call& call, bool is_internal) {
      const std::string& name = *call.op().name;
      std::optional<shadow::TwinRun> twin;
      std::optional<intercept::SideEffects> effects;
      std::optional<Skip> skip;
      bool goes_on = attempt(*outcome, name, [&] {
        twin.emplace(shadow(), call, label, *named_);
        if (call.op().custom) effects.emplace(call);
        checker_.aside([&] { skip = twin->prepare(); });
      });
      // A subclass works out its result's shape on tensors with no data.
      if (skip && !(is_on_subclass_ && skip == Skip::kNoData)) outcome->skipped(*skip);
      call.proceed(effects ? &*effects : nullptr);
      goes_on =
          goes_on && !skip && attempt(*outcome, name, [&] {
            if (const std::optional<Skip> found = effects ? effects->found() : std::nullopt)
              throw Skipped{*found};
            checker_.aside([&] {
              auto measured =
                  twin->finish(call, {.is_internal = is_internal, .only_weights = is_for_weights_});
              has_run_twice_ = true;
              shadow().agenda.then(name, [&name, to = outcome, alive = kept, measured = std::move(measured)] {
                attempt(*to, name, [&] { to->include(*measured); });
              });
            });
          });
      if (!goes_on && twin && skip != Skip::kNotFloating)
        attempt(*outcome, name, [&] { checker_.aside([&] { twin->abandon(); }); });
    }

    /// The optimizer works outside every module, but the update of a module's weight belongs to that module.
    bool updates_chosen_weight(const Call& call) {
      if (!op_.writes || context_.options.modules.empty() || !context_.filter.selects_operator(label))
        return false;
      bool found = false;
      checker_.aside([&] {
        for_each_operand(call, [&](const intercept::Argument& argument, const at::Tensor& each) {
          found =
              found || (argument.use != intercept::Argument::Use::kRead && shadow().updates.has_owner(each));
        });
      });
      return found;
    }

    Shadowed& checker_;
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

  [[nodiscard]] std::int64_t probes_per_step() const {
    return context_->options.budget.value > 0 ? kProbesOnBudget : std::numeric_limits<std::int64_t>::max();
  }

  /// Runs freebench's own work on the shadow.
  void aside(const auto& work) {
    const auto lock = lock_politely(mutex_, *context_->host);
    const intercept::Aside aside;
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    try {
      work();
    } catch (const std::exception& error) {
      if (intercept::tells_of_no_memory(error)) shadow_.ledger.dropped_twins(shadow_.twins.give_way());
      throw;
    }
  }

  void count(const Label& label, const std::string& op, const Outcome& outcome) {
    if (label.op != nullptr) ledger_.called(label);
    if (outcome.failure) {
      ledger_.failed(op, *outcome.failure);
    } else if (outcome.measured && !outcome.lost) {
      ledger_.checked(label, *outcome.measured);
      if (shadow_.fixes) ledger_.fixed(label, outcome.measured->dtype, outcome.measured->error);
    } else {
      ledger_.skipped(outcome.skip.value_or(Skip::kView));
    }
  }

  std::shared_ptr<Context> context_;
  Ledger& ledger_;
  std::mutex mutex_;  // for shadow_; never held during the program's own work
  shadow::Shadow shadow_;
  SlopeCheck slopes_;
  std::atomic<bool> in_backward_ = false;
  std::atomic<bool> has_passed_unnamed_ = false;
  std::atomic<std::thread::id> graph_thread_ = std::this_thread::get_id();
  ReductionJudge judge_{
      .error_of =
          [this](const at::Tensor& tensor) {
            std::shared_ptr<const shadow::Trace> trace;
            aside([&] {
              if (const shadow::TwinRef twin = shadow_.twins.find(tensor)) trace = twin->trace;
            });
            return [trace] {
              return trace && !trace->is_noise && trace->norm > 0 ? trace->absolute / trace->norm : 0;
            };
          },
      .exclusively = [this](const auto& work) { aside(work); },
      .flag = [this](const auto&... finding) { shadow_.tape.add_verdict(finding...); }};
  Collectives collectives_{
      ledger_, [this](const intercept::Transfer& transfer) {
        Collectives::OnArrival on_arrival = watch_reduction(*context_, transfer, judge_);
        aside([&] { shadow_.transfer(transfer.sent, transfer.received, transfer.sums && in_backward_); });
        return on_arrival;
      }};
};

}  // namespace

std::shared_ptr<Checker> make_shadow_checker(std::shared_ptr<Context> context) {
  return std::make_shared<Shadowed>(std::move(context));
}

}  // namespace freebench
