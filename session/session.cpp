#include <freebench/plan.h>
#include <freebench/session.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <stdexcept>
#include <system_error>

#include "intercept/aside.h"
#include "report/attempt.h"
#include "report/files.h"
#include "report/patterns.h"
#include "session/checker.h"

namespace freebench {

namespace {

/// A run that is killed loses no finding of a finished step, and this much of its statistics.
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

}  // namespace

class Session::State {
 public:
  State(const Options& options, std::shared_ptr<Host> host, Place where)
      : context_(std::make_shared<Context>(options, std::move(host), std::move(where))),
        out_(prepare_folder(options.out)),
        checker_(options.perturb == "shadow" ? make_shadow_checker(context_)
                                             : make_one_operator_checker(context_)) {
    checker_->on_backward = [this](const at::Tensor& loss) {
      attempt(context_->ledger, "the loss", [&] {
        if (!context_->pace.backward_begins(loss)) return;
        context_->deepen();
        update_hook();
      });
    };
    begin_step();
    resume();
  }

  void step() {
    if (!std::exchange(steps_by_hand_, true) && steps_ended_ > 0) {
      // The optimizer's steps so far were all part of the program's first step.
      context_->ledger.renumber(first_step_);
      steps_ended_ = 0;
    }
    end_step();
  }

  void optimizer_stepped() {
    if (!steps_by_hand_) end_step();
  }

  void set_step(std::int64_t step) {
    first_step_ = step - steps_ended_;
    begin_step();
  }

  void pause() {
    listening_.reset();
    context_->pace.pause();
  }

  void resume() {
    if (!listening_ && checker_) listening_.emplace(checker_);
    context_->pace.resume();
    update_hook();
  }

  [[nodiscard]] Report report() const {
    Report report = context_->ledger.report(rank_.value_or(0));
    report.steps = steps_ended_;
    report.complete = !checker_;
    report.sampling = context_->pace.totals();
    return report;
  }

  [[nodiscard]] at::Tensor wide_value(const at::Tensor& tensor) const {
    if (!checker_) throw std::logic_error("wide_value: the session has finished, and its twins are gone");
    return checker_->wide_value(tensor);
  }

  Report finish() {
    if (!checker_) return report();
    pause();
    settle();
    checker_->on_backward = nullptr;
    checker_.reset();
    rank_ = rank_ ? rank_ : context_->host->rank();
    warn_of_idle_filters();
    const bool saved = save();
    Report result = report();
    if (!context_->options.quiet) {
      context_->host->print(summary(result) +
                            (saved ? "  report: " + report_file(context_->options.out).string() + '\n' : ""));
    }
    return result;
  }

 private:
  [[nodiscard]] std::int64_t current_step() const { return first_step_ + steps_ended_; }

  void begin_step() {
    rank_ = rank_ ? rank_ : context_->host->rank();  // a process group may be made after the session
    context_->begin_step(current_step(), rank_.value_or(0));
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
    settle();
    if (is_muted_)
      context_->ledger.unseen(context_->step_skip() == Skip::kBudget ? "steps beyond the budget"
                                                                     : "steps that are filtered");
    ++steps_ended_;
    const std::int64_t sites = context_->ledger.site_changes();
    if (sites != std::exchange(saved_sites_, sites) || std::chrono::steady_clock::now() >= next_save_) save();
    attempt(context_->ledger, "the end of a step", [&] { context_->pace.end_step(); });
    begin_step();
  }

  [[nodiscard]] std::filesystem::path report_file(const std::filesystem::path& out) const {
    return (rank_ ? out / ("rank" + std::to_string(*rank_)) : out) / "report.json";
  }

  bool save() {
    try {
      next_save_ = std::chrono::steady_clock::now() + kSaveInterval;
      const Report now = report();
      write_file(report_file(out_), to_json(now));
      if (now.complete) write_tables(now, report_file(out_).parent_path());
      return true;
    } catch (const std::system_error& error) {
      context_->ledger.warn("out: cannot write " + report_file(out_).string() + " (" +
                            error.code().message() + ')');
      return false;
    }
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

  std::shared_ptr<Context> context_;
  std::filesystem::path out_;
  std::shared_ptr<Checker> checker_;  // null once finished
  std::optional<intercept::Listening> listening_;
  std::optional<int> rank_;
  std::int64_t first_step_ = 0;
  std::int64_t steps_ended_ = 0;
  bool steps_by_hand_ = false;
  bool is_muted_ = false;
  std::int64_t saved_sites_ = 0;
  std::chrono::steady_clock::time_point next_save_;
};

Session::Session(const Options& options, std::shared_ptr<Host> host, std::source_location where) {
  validate(options);
  state_ = std::make_unique<State>(with_plan(options), host ? std::move(host) : std::make_shared<Host>(),
                                   Place{.file = where.file_name(), .line = static_cast<int>(where.line())});
}

Session::~Session() { state_->finish(); }

void Session::step() { state_->step(); }
void Session::optimizer_stepped() { state_->optimizer_stepped(); }
void Session::set_step(std::int64_t step) { state_->set_step(step); }
void Session::pause() { state_->pause(); }
void Session::resume() { state_->resume(); }
at::Tensor Session::wide_value(const at::Tensor& tensor) const { return state_->wide_value(tensor); }
Report Session::report() const { return state_->report(); }
Report Session::finish() { return state_->finish(); }

}  // namespace freebench
