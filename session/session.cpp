#include <freebench/plan.h>
#include <freebench/session.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <stdexcept>
#include <system_error>

#include "intercept/aside.h"
#include "report/attempt.h"
#include "report/patterns.h"
#include "session/checker.h"

namespace freebench {

namespace {

/// A run that is killed loses this much of its statistics. The journal has the rest.
constexpr std::chrono::seconds kSaveInterval{10};

Options with_plan(Options options) {
  if (options.plan.empty()) return options;
  const Plan plan = load_plan(options.plan);
  options.handler = "fix";
  for (const PlannedModule& module : plan.modules)
    options.modules.push_back(module.name == "*" ? "*" : literal_glob(module.name));
  options.lines.insert(options.lines.end(), plan.lines.begin(), plan.lines.end());
  return options;
}

std::shared_ptr<Checker> make_checker(const std::shared_ptr<Context>& context) {
  if (context->options.handler == "record") return make_recorder(context);
  return context->options.perturb == "shadow" ? make_shadow_checker(context)
                                              : make_one_operator_checker(context);
}

}  // namespace

class Session::State {
 public:
  State(const Options& options, std::shared_ptr<Host> host, Place where)
      : context_(std::make_shared<Context>(options, std::move(host), std::move(where))),
        checker_(make_checker(context_)) {
    checker_->on_backward = [this](const at::Tensor& loss) {
      attempt(context_->ledger, "the loss", [&] {
        if (!context_->pace.backward_begins(loss)) return;
        context_->deepen();
        update_hook();
      });
    };
    rank_ = context_->host->rank();
    context_->destination.claim(rank_);
    begin_step();
    resume();
    save();
  }

  /// A forked child, such as a DataLoader's worker, inherits the session, its open files, and locks that
  /// other threads may hold. It must touch none of them.
  [[nodiscard]] bool is_inherited() const { return getpid() != process_; }

  void step() {
    if (is_inherited()) return;
    const auto lock = lock_politely(mutex_, *context_->host);
    if (!std::exchange(steps_by_hand_, true) && steps_ended_ > 0) {
      // The optimizer's steps so far were all part of the program's first step.
      context_->ledger.renumber(first_step_);
      steps_ended_ = 0;
      next_save_ = {};
    }
    end_step();
  }

  void optimizer_stepped() {
    if (is_inherited()) return;
    const auto lock = lock_politely(mutex_, *context_->host);
    if (!steps_by_hand_) end_step();
  }

  void set_step(std::int64_t step) {
    first_step_ = step - steps_ended_;
    if (checker_) begin_step();
  }

  void pause() {
    listening_.reset();
    context_->pace.pause();
    with_checker([](Checker& checker) {
      const intercept::Aside aside;
      checker.flush();
    });
  }

  void resume() {
    if (!listening_ && checker_) listening_.emplace(checker_);
    context_->pace.resume();
    update_hook();
  }

  [[nodiscard]] Report report() const {
    const auto lock = lock_politely(mutex_, *context_->host);
    return completed(context_->ledger.report(rank_.value_or(0)));
  }

  [[nodiscard]] bool is_checking() const { return context_->step_is_selected() && !is_inherited(); }

  void with_checker(const auto& work) {
    if (is_inherited()) return;
    auto lock = lock_politely(mutex_, *context_->host);
    const std::shared_ptr<Checker> checker = checker_;
    lock.unlock();
    if (checker) attempt(context_->ledger, "the record", [&] { work(*checker); });
  }

  [[nodiscard]] std::filesystem::path out() const { return context_->destination.root(); }

  [[nodiscard]] at::Tensor wide_value(const at::Tensor& tensor) const {
    if (!checker_) throw std::logic_error("wide_value: the session has finished, and its twins are gone");
    return checker_->wide_value(tensor);
  }

  Report finish() {
    if (is_inherited()) return {};
    const auto lock = lock_politely(mutex_, *context_->host);
    if (!checker_) return report();
    pause();
    settle();
    ask_for_unseen();
    for (const std::string& warning : checker_->idle_filters()) context_->ledger.warn(warning);
    checker_->on_backward = nullptr;
    checker_.reset();
    learn_rank();
    warn_of_idle_filters();
    const bool saved = save();
    Report result = report();
    if (!context_->options.quiet) {
      context_->host->print(summary(result) + (saved ? "  report: " + shown_report().string() + '\n' : ""));
    }
    return result;
  }

 private:
  [[nodiscard]] std::int64_t current_step() const { return first_step_ + steps_ended_; }

  /// With what the ledger does not know.
  [[nodiscard]] Report completed(Report report) const {
    report.steps = steps_ended_;
    report.complete = !checker_;
    report.handler = context_->options.handler;
    report.sampling = context_->pace.totals();
    report.coverage.unseen.insert(unseen_.begin(), unseen_.end());
    return report;
  }

  void ask_for_unseen() {
    attempt(context_->ledger, "the end of a step", [&] { unseen_ = context_->host->unseen(); });
  }

  /// A process group may be made after the session.
  void learn_rank() {
    if (rank_) return;
    attempt(context_->ledger, "the end of a step", [&] { rank_ = context_->host->rank(); });
    if (!rank_) return;
    context_->destination.claim(rank_);
    next_save_ = {};
  }

  void begin_step() {
    checker_->exclusively([&] { context_->begin_step(current_step(), rank_.value_or(0)); });
    update_hook();
  }

  /// A step that is left out does not even enter the hook. The first one does: only its end shows that steps
  /// end where the hook can be turned on again. Twins that fix results must be looked after in every step.
  void update_hook() {
    const bool is_needed =
        context_->step_is_selected() || steps_ended_ == 0 || context_->options.handler == "fix";
    if (listening_) is_muted_ = listening_->mute(!is_needed);
  }

  void settle() {
    attempt(context_->ledger, "the end of a step", [&] {
      const intercept::Aside aside;
      if (context_->step_is_selected() || context_->options.handler == "fix") checker_->end_step();
    });
  }

  void end_step() {
    if (!checker_) return;
    learn_rank();
    settle();
    if (is_muted_)
      context_->ledger.unseen(context_->step_skip() == Skip::kBudget ? "steps beyond the budget"
                                                                     : "steps that are filtered");
    ++steps_ended_;
    if (!is_muted_) ask_for_unseen();
    if (context_->ledger.site_changes() != saved_sites_ || std::chrono::steady_clock::now() >= next_save_) {
      save();
    } else if (context_->step_is_selected()) {
      context_->destination.add_to_journal(completed(context_->ledger.progress(rank_.value_or(0))));
    }
    attempt(context_->ledger, "the end of a step", [&] { context_->pace.end_step(); });
    begin_step();
  }

  /// Spelt as the options spell `out`.
  [[nodiscard]] std::filesystem::path shown_report() const {
    const std::filesystem::path file = context_->destination.folder() / "report.json";
    return context_->options.out / file.lexically_relative(given_out_);
  }

  bool save() {
    next_save_ = std::chrono::steady_clock::now() + kSaveInterval;
    saved_sites_ = context_->ledger.site_changes();
    return context_->destination.save(report());
  }

  void warn_of_idle_filters() {
    const Options& options = context_->options;
    Ledger& ledger = context_->ledger;
    if (!selects(options.ranks, rank_.value_or(0))) {
      if (!rank_) ledger.warn("ranks: nothing was checked, since this process is in no job and so is rank 0");
      return;
    }
    const auto was_reached = [&](const Range& range) { return range.first <= current_step(); };
    const bool checked_nothing = report().coverage.checked == 0;
    for (const Range& range : options.steps) {
      // The step after the last one that ended has begun, but it may have been empty.
      if (was_reached(range) && !(checked_nothing && range.first == current_step() && steps_ended_ > 0))
        continue;
      ledger.warn("steps: " + std::to_string(range.first) + " matched nothing; steps count from 0, and " +
                  std::to_string(steps_ended_) + " ended");
    }
    if (!options.steps.empty() && std::ranges::none_of(options.steps, was_reached)) return;
    for (const std::string& warning : context_->filter.unmatched()) ledger.warn(warning);
  }

  mutable std::recursive_mutex mutex_;  // an optimizer may step on any thread
  pid_t process_ = getpid();
  std::shared_ptr<Context> context_;
  std::filesystem::path given_out_ = context_->destination.root();
  std::shared_ptr<Checker> checker_;  // null once finished
  std::optional<intercept::Listening> listening_;
  std::optional<int> rank_;
  std::int64_t first_step_ = 0;
  std::int64_t steps_ended_ = 0;
  bool steps_by_hand_ = false;
  bool is_muted_ = false;
  std::map<std::string, std::int64_t> unseen_;  // as the host last said
  std::int64_t saved_sites_ = 0;
  std::chrono::steady_clock::time_point next_save_;
};

Session::Session(const Options& options, std::shared_ptr<Host> host, std::source_location where) {
  validate(options);
  state_ = std::make_unique<State>(with_plan(options), host ? std::move(host) : std::make_shared<Host>(),
                                   Place{.file = where.file_name(), .line = static_cast<int>(where.line())});
}

Session::~Session() {
  state_->finish();
  if (state_->is_inherited()) std::ignore = state_.release();
}

void Session::step() { state_->step(); }
void Session::optimizer_stepped() { state_->optimizer_stepped(); }
void Session::set_step(std::int64_t step) { state_->set_step(step); }
void Session::pause() { state_->pause(); }
void Session::resume() { state_->resume(); }
at::Tensor Session::wide_value(const at::Tensor& tensor) const { return state_->wide_value(tensor); }
std::filesystem::path Session::out() const { return state_->out(); }
bool Session::is_checking() const { return state_->is_checking(); }
void Session::begin_module(const ModuleCall& call) {
  state_->with_checker([&](Checker& checker) { checker.begin_module(call); });
}
void Session::end_module(const c10::IValue& outputs) {
  state_->with_checker([&](Checker& checker) { checker.end_module(outputs); });
}
void Session::save(const std::string& name, const c10::IValue& value, bool with_gradients) {
  state_->with_checker([&](Checker& checker) { checker.save(name, value, with_gradients); });
}
Report Session::report() const { return state_->report(); }
Report Session::finish() { return state_->finish(); }

void watch_this_thread() { intercept::join_listeners(); }

}  // namespace freebench
