// The steps of a session, and its beginning and end.
#include <freebench/msprobe.h>
#include <freebench/session.h>
#include <unistd.h>

#include "common/lock.h"
#include "common/patterns.h"
#include "handlers/agreement/agreement.h"
#include "handlers/twin_check/twin_check.h"
#include "intercept/capture.h"
#include "report/findings.h"
#include "session/agreement.h"
#include "session/call_pipeline.h"
#include "session/record_pipeline.h"
#include "session/scanning_listener.h"
#include "session/shadow_pipeline.h"

namespace freebench {

class Session::State {
 public:
  State(const Options& options, std::shared_ptr<Host> host, Place where)
      : context_(std::make_shared<SessionContext>(options, std::move(host), std::move(where))),
        pipeline_(choose_pipeline()),
        scanning_(context_->scans() ? std::make_shared<ScanningListener>(context_, pipeline_) : nullptr) {
    if (const auto outer = outer_.lock(); outer && outer->step_is_selected && intercept::is_listening())
      outer->report.unseen("nested watches");
    claim(context_->host->rank());
    begin_step();
    resume();
    newest = context_;
    context_->output.save(report());
    context_->scheduler.on_late_check([this] {
      if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) update_hook();
    });
  }

  /// A forked child, such as a DataLoader's worker, inherits the session, its open files, and locks that
  /// other threads may hold. It must touch none of them.
  [[nodiscard]] bool is_inherited() const { return getpid() != process_; }
  [[nodiscard]] bool is_checking() const { return context_->step_is_selected && !is_inherited(); }
  [[nodiscard]] SessionContext& context() const { return *context_; }
  [[nodiscard]] std::filesystem::path out() const { return context_->output.root(); }

  void step(bool is_by_hand) {
    if (is_inherited() || intercept::is_capturing()) return;
    const auto lock = locked();
    if (is_by_hand && !std::exchange(steps_by_hand_, true) && steps_ended_ > 0) {
      // The optimizer's steps so far were all part of the program's first step.
      context_->report.renumber(first_step_);
      steps_ended_ = 0;
      context_->output.expire();
    }
    if (pipeline_ && is_by_hand == steps_by_hand_) end_step();
    interrupt::throw_kept();
    if (scanning_) scanning_->catcher().stop_if_caught();
  }

  void update_begins(std::span<const at::Tensor> weights) {
    if (const auto held = is_inherited() ? nullptr : pipeline())
      attempt(context_->report, "an optimizer's step", [&] { held->update_begins(weights); });
  }

  void set_step(std::int64_t step) {
    const auto lock = locked();
    first_step_ = step - steps_ended_;
    if (pipeline_) begin_step();
  }

  void pause(bool is_last = false) {
    if (is_inherited()) return listening_.reset();
    const auto lock = locked();
    listening_.reset();
    context_->scheduler.pause();
    if (scanning_ && !is_last) scanning_->catcher().lose_track();
    if (pipeline_) guarded([&] { pipeline_->flush(); });
    with_recorder([](record::Recorder& recorder) {
      const intercept::InternalOpsGuard internal;
      recorder.flush();
    });
  }

  void resume() {
    if (is_inherited()) return;
    const auto lock = locked();
    if (!listening_ && pipeline_)
      listening_.emplace(scanning_ ? std::shared_ptr<intercept::Listener>(scanning_) : pipeline_);
    context_->scheduler.resume();
    update_hook();
  }

  [[nodiscard]] Report report() const {
    const auto lock = locked();
    return completed(context_->report.build(rank()));
  }

  /// Null once the session has finished.
  [[nodiscard]] std::shared_ptr<Pipeline> pipeline() const {
    const auto lock = locked();
    return pipeline_;
  }

  void with_recorder(c10::function_ref<void(record::Recorder&)> work) {
    if (const auto held = is_inherited() || recorder_ == nullptr ? nullptr : pipeline())
      attempt(context_->report, "the record", [&] { work(*recorder_); });
  }

  [[nodiscard]] handlers::Tracer& tracer() const {
    if (tracer_ == nullptr || !pipeline()) throw std::logic_error("this session traces nothing");
    return *tracer_;
  }

  Report finish() {
    if (is_inherited()) return {};
    const auto lock = locked();
    if (!pipeline_) return report();
    pause(/*is_last=*/true);
    if (newest.lock() == context_) newest = outer_;
    judge_step(/*is_last=*/true);
    scanning_.reset();
    ask_for_unseen();
    with_recorder([&](const record::Recorder& recorder) {
      for (const std::string& warning : recorder.unmatched()) context_->report.warn(warning);
    });
    context_->scheduler.on_late_check(nullptr);
    pipeline_.reset();
    const Progress progress{context_->output.rank(), current_step(), steps_ended_,
                            report().coverage.checked + report().coverage.scanned == 0};
    for (const std::string& warning : context_->filter.unmatched(context_->options, progress))
      context_->report.warn(warning);
    const bool saved = context_->output.save(report());
    Report result = report();
    Outcome dropped;
    if (!context_->options.quiet)
      attempt(dropped, "the summary", [&] {
        context_->host->print(summary(result) +
                              (saved ? "  report: " + context_->output.shown_report() + '\n' : ""));
      });
    return result;
  }

 private:
  std::shared_ptr<Pipeline> choose_pipeline() {
    const handlers::HandlerType& type = handlers::handler_types().at(context_->options.handler);
    if (!type.traits.runs_again) {
      const auto made = std::make_shared<RecordPipeline>(context_);
      recorder_ = &made->recorder;
      return made;
    }
    if (context_->options.perturb != perturb::kShadow) return std::make_shared<CallPipeline>(context_, type);
    const auto make_handler = [&](perturb::Shadow& shadow) -> std::unique_ptr<handlers::TwinHandler> {
      if (!type.traits.is_internal) return std::make_unique<handlers::TwinCheck>(*context_, shadow);
      auto made = std::make_unique<handlers::Tracer>(*context_, shadow);
      tracer_ = made.get();
      return made;
    };
    return std::make_shared<ShadowPipeline>(context_, type, make_handler);
  }

  [[nodiscard]] std::unique_lock<std::recursive_mutex> locked() const {
    return lock_unblocking_host(mutex_, *context_->host);
  }
  [[nodiscard]] std::int64_t current_step() const { return first_step_ + steps_ended_; }
  [[nodiscard]] int rank() const { return context_->output.rank().value_or(0); }
  void guarded(const auto& work) { attempt(context_->report, "the end of a step", work); }
  void ask_for_unseen() {
    guarded([&] { unseen_ = context_->host->unseen(); });
  }

  /// With what the report builder does not know.
  [[nodiscard]] Report completed(Report report) const {
    report.steps = steps_ended_;
    report.complete = !pipeline_;
    report.local_ranks = local_ranks_;
    report.handler = context_->options.handler;
    report.sampling = context_->scheduler.totals();
    report.memory = context_->memory;
    report.coverage.unseen.insert(unseen_.begin(), unseen_.end());
    if (std::ranges::any_of(unseen_, [](const auto& each) { return each.first.starts_with("compiled"); })) {
      for (Accuracy& step : report.accuracy) step.lower_bound.emplace_back("compiled graphs");
    }
    return report;
  }

  void claim(std::optional<int> rank) {
    context_->output.claim(rank, context_->host->has_prepared_out());
    local_ranks_ = context_->host->local_ranks();
  }

  void begin_step() {
    pipeline_->begin_step(current_step(), selects(context_->options.steps, current_step()),
                          selects(context_->options.ranks, rank()));
    update_hook();
  }

  /// A step that is left out does not even enter the hook. The first one does: only its end shows that steps
  /// end where the hook can be turned on again.
  void update_hook() {
    bool is_idle = listening_ && !pipeline_->needs_step() && !context_->scheduler.scans() && steps_ended_ > 0;
    if (is_idle) guarded([&] { is_idle = context_->host->may_unhook(); });
    if (listening_) is_muted_ = listening_->mute(is_idle);
  }

  void judge_step(bool is_last) {
    guarded([&] {  // a process group may be made after the session
      if (const auto known = context_->output.rank() ? std::nullopt : context_->host->rank()) claim(known);
    });
    guarded([&] { pipeline_->end_step(); });
    if (scanning_) guarded([&] { scanning_->end_step(/*waits=*/is_last || context_->options.stop_on_nan); });
    guarded([&] {
      for (const auto& [step, scalars] : context_->report.take_scalars()) context_->host->log(step, scalars);
    });
  }

  void announce(const Report& report) {
    Outcome dropped;
    if (const std::string text = announcement(report, announced_); !text.empty() && !context_->options.quiet)
      attempt(dropped, "a finding", [&] { context_->host->print(text); });
  }

  void end_step() {
    judge_step(/*is_last=*/false);
    if (is_muted_)
      context_->report.unseen(context_->scheduler.skip() == Skip::kBudget ? "steps beyond the budget"
                                                                          : "steps that are filtered");
    ++steps_ended_;
    if (!is_muted_) ask_for_unseen();
    if (context_->output.is_stale()) {
      const Report now = report();
      context_->output.save(now);
      announce(now);
    } else if (pipeline_->needs_step() || !context_->scheduler.scans()) {
      context_->output.add_to_journal(completed(context_->report.progress(rank())));
    }
    guarded([&] { context_->scheduler.end_step(); });
    begin_step();
  }

  static inline thread_local std::weak_ptr<SessionContext> newest;  // of those that have not finished

  pid_t process_ = getpid();
  std::weak_ptr<SessionContext> outer_ = newest;
  std::shared_ptr<SessionContext> context_;
  record::Recorder* recorder_ = nullptr;  // the pipeline's, if it has one; like the next
  handlers::Tracer* tracer_ = nullptr;
  mutable std::recursive_mutex mutex_;  // for all below: an optimizer may step on any thread
  std::shared_ptr<Pipeline> pipeline_;
  std::shared_ptr<ScanningListener> scanning_;  // null unless the options ask for it
  std::set<std::pair<std::string, int>> announced_;
  std::optional<intercept::ListenerHandle> listening_;
  std::int64_t first_step_ = 0;
  std::int64_t steps_ended_ = 0;
  bool steps_by_hand_ = false;
  bool is_muted_ = false;
  int local_ranks_ = 0;
  std::map<std::string, std::int64_t> unseen_;  // as the host last said
};

Session::Session(const Options& options, std::shared_ptr<Host> host, std::source_location where) {
  const auto type = handlers::handler_types().find(options.handler);
  if (type == handlers::handler_types().end() || !type->second.traits.is_internal) validate(options);
  state_ = std::make_unique<State>(with_plan(options), host ? std::move(host) : std::make_shared<Host>(),
                                   Place{.file = where.file_name(), .line = static_cast<int>(where.line())});
}

Session::~Session() {
  state_->finish();
  if (state_->is_inherited()) std::ignore = state_.release();
}

void Session::step() { state_->step(/*is_by_hand=*/true); }
void Session::optimizer_stepped() { state_->step(/*is_by_hand=*/false); }
void Session::update_begins(std::span<const at::Tensor> weights) { state_->update_begins(weights); }
void Session::set_step(std::int64_t step) { state_->set_step(step); }
void Session::pause() { state_->pause(); }
void Session::resume() { state_->resume(); }
std::filesystem::path Session::out() const { return state_->out(); }
bool Session::is_checking() const { return state_->is_checking(); }
Report Session::report() const { return state_->report(); }
Report Session::finish() { return state_->finish(); }

at::Tensor Session::wide_value(const at::Tensor& tensor) const {
  if (const std::shared_ptr<Pipeline> pipeline = state_->pipeline())
    return pipeline->wide_value(tensor, std::nullopt);
  throw std::logic_error("wide_value: the session has finished, and its twins are gone");
}
void Session::begin_module(const ModuleCall& call) {
  state_->with_recorder([&](record::Recorder& each) { each.begin_module(call); });
}
void Session::end_module(const c10::IValue& outputs) {
  state_->with_recorder([&](record::Recorder& each) { each.end_module(outputs); });
}
void Session::save(const std::string& name, const c10::IValue& value, bool with_gradients) {
  state_->with_recorder([&](record::Recorder& each) { each.save(name, value, with_gradients); });
}

void Agreements::same(Session& session, const Program& first, const Program& second) {
  handlers::same(session.state_->tracer(), first, second);
}
void Agreements::isolated(Session& session, Program as_given, std::vector<Program> with_others_changed,
                          Program with_own_changed) {
  handlers::isolated(session.state_->tracer(),
                     {std::move(as_given), std::move(with_others_changed), std::move(with_own_changed)});
}

void Agreements::trace_with(Session& session, std::shared_ptr<intercept::TraceHost> host) {
  session.state_->context().trace_host = std::move(host);
}

at::Tensor Agreements::values_of(Session& session, const at::Tensor& tensor, bool is_twin) {
  const std::shared_ptr<Pipeline> pipeline = session.state_->pipeline();
  const std::optional<Skip> skip = intercept::skip_reason(tensor);
  if (!pipeline || (skip && skip != Skip::kComplex && skip != Skip::kFloat8)) return {};
  const intercept::InternalOpsGuard internal;
  const at::Tensor values = is_twin ? pipeline->wide_value(tensor, at::kCPU) : tensor.tensor_data().cpu();
  return intercept::plain_values(values.resolve_conj().resolve_neg())
      .to(at::kDouble, /*non_blocking=*/false, /*copy=*/!is_twin, at::MemoryFormat::Contiguous)
      .contiguous();
}

void Agreements::conclude(Session& session, Agreement agreement, const std::optional<Mismatch>& mismatch) {
  static const std::string no_call = "result";
  SessionContext& context = session.state_->context();
  if (mismatch) {
    const Verdict verdict{.kind = Kind::kMismatch,
                          .error = agreement.wide_distance,
                          .evidence = mismatch->evidence,
                          .advice = mismatch->advice};
    const Place* place =
        context.locator.within(Place(), Source{.file = mismatch->file, .line = mismatch->line});
    context.report.flag({.op = &no_call,
                         .step = mismatch->step,
                         .place = context.locator.within(*place, mismatch->module),
                         .layer = kTraceLayer},
                        {&verdict, 1});
  }
  context.report.conclude(std::move(agreement));
}

void watch_this_thread() { intercept::join_listeners(); }
void remove_dropout() { intercept::remove_dropout(); }

}  // namespace freebench
