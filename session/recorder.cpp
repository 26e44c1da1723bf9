#include "session/recorder.h"

#include <ATen/core/jit_type.h>
#include <c10/core/GradMode.h>

#include "intercept/aside.h"
#include "intercept/tensors.h"
#include "intercept/traverse.h"
#include "report/attempt.h"
#include "session/subclasses.h"

namespace freebench {
namespace {

using intercept::Family;
using intercept::Interest;
using record::Draft;

c10::IValue as_list(std::span<const c10::IValue> values) {
  if (values.size() == 1 && values.front().isList()) return values.front();
  return c10::ivalue::Tuple::create(std::vector(values.begin(), values.end()));
}

/// Why no call of the operator is recorded.
std::optional<Skip> never_recorded(const intercept::Operator& op) {
  if (op.skip == Skip::kView || op.skip == Skip::kBookkeeping) return op.skip;
  return op.is(Family::kUninitialised) ? std::optional(Skip::kFactory) : std::nullopt;
}

/// What a call gives that changes its arguments and returns nothing.
std::vector<at::Tensor> written_by(const intercept::Call& call) {
  std::vector<at::Tensor> written;
  for (std::size_t i = 0; i < call.values().size() && call.op().returns_argument.empty(); ++i) {
    if (call.op().arguments[i].use != intercept::Argument::Use::kRead)
      std::ranges::move(intercept::tensors_in(call.values().subspan(i, 1)), std::back_inserter(written));
  }
  return written;
}

}  // namespace

record::Entry Recorder::Open::entry(const std::string& stage, Draft value) const {
  const bool is_forward = stage == "forward";
  return {.name = name(stage),
          .value = std::move(value),
          .parent = parent_prefix.empty()
                        ? ""
                        : parent_prefix + (is_forward ? ".forward" : ".backward") + parent_suffix,
          .stack = is_forward ? stack : nullptr};
}

Recorder::Recorder(std::shared_ptr<Context> context)
    : context_(std::move(context)),
      ledger_(context_->ledger),
      records_operators_(context_->options.level == "L1" || context_->options.level == "mix"),
      files_(context_->options, context_->destination, context_->agenda, ledger_),
      describer_(context_->options, files_, context_->agenda, [this] { return context_->step(); }),
      desk_{.describer = describer_, .add = [this](record::Entry entry) { add(std::move(entry)); }},
      gradients_(ledger_),
      range_(context_->options.between),
      collectives_(ledger_,
                   [this](const intercept::Transfer& transfer) { return record_transfer(transfer); }) {}

Recorder::Thread& Recorder::this_thread() {
  const auto lock = lock_politely(mutex_, *context_->host);
  return threads_[std::this_thread::get_id()];
}

void Recorder::add(record::Entry entry) {
  const auto lock = lock_politely(mutex_, *context_->host);
  for (auto& [id, thread] : threads_) add_last(thread);
  if (files_.is_full()) return ledger_.skipped(Skip::kRecordFull);
  files_.add(std::move(entry), context_->step());
}

void Recorder::add_last(Thread& thread) {
  const auto lock = lock_politely(mutex_, *context_->host);
  std::optional<Last> last = std::exchange(thread.last, std::nullopt);
  if (last && context_->checks(Stage::kForward)) files_.add(std::move(last->forward), context_->step());
}

void Recorder::begin(Open& call, const Place& place) {
  const std::vector<Open>& around = this_thread().modules;
  if (const auto parent = std::ranges::find_if(around.rbegin(), around.rend(), &Open::is_recorded);
      parent != around.rend()) {
    call.parent_prefix = parent->prefix;
    call.parent_suffix = parent->suffix;
  }
  call.is_recorded = true;
  call.stack = context_->host->stack();
  call.place.key("module") << record::quoted(place.module);
  call.place.key("file") << record::quoted(place.file);
  call.place.key("line") << std::to_string(place.line);
  const bool recomputes = intercept::running_node() && context_->current_stage() == Stage::kForward;
  call.marks.key("is_recompute") << (recomputes ? "true" : "false");
  // With gradients on, it is an optimizer's closure.
  if (call.stack != nullptr && !call.stack->phase.empty() &&
      (call.stack->phase != "optimizer" || !c10::GradMode::is_enabled()))
    call.marks.key("phase") << record::quoted(call.stack->phase);
  call.first_node = intercept::next_node().sequence;
}

Recorder::Last Recorder::end(Open call, const c10::IValue& outputs) {
  Last last;
  if (context_->checks(Stage::kForward)) {
    Draft value("{");
    value << call.inputs;
    value.key("output") << (describer_.wants_outputs()
                                ? describer_.list(outputs, call.name("forward") + ".output",
                                                  !call.writes_blank)
                                : Draft("[]"));
    value.item() << call.marks << ", " << call.place << "}";
    last.forward = call.entry("forward", std::move(value));
  }
  if (context_->checks(Stage::kBackward) && intercept::next_node().sequence != call.first_node) {
    const std::vector<at::Tensor> results = intercept::tensors_in({&outputs, 1});
    if (!call.parameters.empty() && describer_.wants_outputs()) {
      gradients_.tap(call.parameters, results, call.first_node,
                     parameters_reader(desk_, call.entry("parameters_grad", {}), call.parameter_names));
    }
    last.tapping = gradients_.tap(
        call.sources, results, call.first_node,
        backward_reader(desk_, call.entry("backward", call.place), call.sources.size(), results.size()));
  }
  last.call = std::move(call);
  return last;
}

Interest Recorder::interest_in(const intercept::Operator& op) {
  const auto pass = [&](Skip reason) {
    ledger_.skipped(reason);
    return Interest::kNone;
  };
  if (collectives_.need(op)) return Interest::kCall;
  if (files_.is_full()) return pass(Skip::kRecordFull);
  if (!context_->step_is_selected() || !records_operators_) return pass(Skip::kFiltered);
  const std::optional<Skip> skip = never_recorded(op);
  return skip && !op.is(Family::kUninitialised) ? pass(*skip) : Interest::kCall;
}

std::optional<Skip> Recorder::begin_operator(const intercept::Operator& op, Open& call) {
  const std::vector<Open>& around = this_thread().modules;
  if (const std::optional<Skip> skip = never_recorded(op)) return skip;
  if (!around.empty() && around.back().hides_within) return Skip::kWithinRecorded;
  // Autograd's own calls are recorded as the backward of the calls that they serve. Others count as forward.
  const std::optional<intercept::RunningNode> node = intercept::running_node();
  if (node && !node->is_custom && op.skip != Skip::kCollective && !Subclasses::are_entered() &&
      !context_->locator.runs_user_code())
    return Skip::kWithinRecorded;
  const Place* place = context_->locator.here();
  // Threads that load weights or data do so in an order that differs from run to run.
  if (place->module.empty() && intercept::is_guest()) return Skip::kOtherThread;
  Label label = context_->label(op, Stage::kForward);
  label.place = place;
  call.prefix = label.alias.empty() ? *op.name + '.' + std::to_string(label.ordinal) : label.alias;
  const bool is_in_range = range_.begin(call.name("forward"));
  range_.end(call.name("forward"));
  const bool is_selected = !context_->excludes(label) || (!around.empty() && around.back().selects_within);
  if (!is_in_range || !is_selected) return Skip::kFiltered;
  begin(call, *label.place);
  return std::nullopt;
}

void Recorder::on_call(intercept::Call& call) {
  collectives_.before_use(call);
  if (call.op().skip == Skip::kCollective) {
    if (!call.op().is(Family::kTransfers)) ledger_.skipped(Skip::kCollective);
    return collectives_.proceed(call);
  }
  if (Subclasses::pass_on(call, *this, *context_->host, ledger_)) return;

  const std::string& op = *call.op().name;
  Open open;
  std::vector<at::Tensor> written;
  const bool began = attempt(ledger_, op, [&] {
    open.writes_blank = blanks_.fills_in_part(call);
    if (const std::optional<Skip> skip = begin_operator(call.op(), open)) return ledger_.skipped(*skip);
    const intercept::Aside aside;
    written = written_by(call);
    Thread& thread = this_thread();
    if (const auto lock = lock_politely(mutex_, *context_->host);
        thread.last && thread.last->call.prefix == open.prefix) {
      record::Gradients::cancel(thread.last->tapping);
      open = std::move(thread.last->call);
      thread.last.reset();
      return ledger_.skipped(Skip::kWithinRecorded);
    }
    add_last(thread);
    for (const at::Tensor& each : intercept::tensors_in(call.values())) {
      if (!each.unsafeGetTensorImpl()->is_wrapped_number()) open.sources.emplace_back(each);
    }
    if (context_->checks(Stage::kForward))
      open.inputs = describer_.inputs(call, open.name("forward"), open.writes_blank);
  });
  if (!began || !open.is_recorded) {
    call.proceed();
    if (call.op().is(Family::kUninitialised)) attempt(ledger_, op, [&] { blanks_.add_results(call); });
    return;
  }
  proceed_or_count(call, ledger_);
  attempt(ledger_, op, [&] { end_operator(call, std::move(open), std::move(written)); });
}

void Recorder::end_operator(const intercept::Call& call, Open open, std::vector<at::Tensor> written) {
  const intercept::Aside aside;
  if (!context_->checks(Stage::kForward)) ledger_.skipped(Skip::kOtherStage);
  const c10::IValue outputs =
      call.values().empty() ? c10::IValue(std::move(written)) : as_list(call.values());
  Last last = end(std::move(open), outputs);
  const auto lock = lock_politely(mutex_, *context_->host);
  Thread& thread = this_thread();
  thread.last = std::move(last);
  if (!context_->host->has_aliases()) add_last(thread);
}

Collectives::OnArrival Recorder::record_transfer(const intercept::Transfer& transfer) {
  Open call;
  std::optional<Skip> skip =
      context_->checks(Stage::kForward) ? begin_operator(*transfer.op, call) : Skip::kOtherStage;
  if (skip) {
    ledger_.skipped(*skip);
    return nullptr;
  }
  const std::vector<at::Tensor> none;
  call.inputs.key("input_args") << describer_.list(describer_.wants_inputs() ? transfer.sent : none,
                                                   call.name("forward") + ".input");
  call.inputs.key("input_kwargs") << "{}";
  return [this, call, none](const intercept::Transfer& done, bool has_arrived) mutable {
    if (!has_arrived) call.marks.key("is_unfinished") << "true";
    call.first_node = intercept::next_node().sequence;  // it has no backward
    add(end(std::move(call), has_arrived ? done.received : none).forward);
  };
}

void Recorder::write_out(bool close) {
  gradients_.flush(close);
  const auto lock = lock_politely(mutex_, *context_->host);
  for (auto& [id, thread] : threads_) add_last(thread);
  context_->agenda.settle();
  files_.flush(close);
  if (close) counts_.clear();
}

void Recorder::flush() {
  collectives_.poll();
  write_out(/*close=*/false);
}

void Recorder::end_step() {
  collectives_.end_step();
  range_.end_step();
  write_out(/*close=*/true);
}

std::vector<std::string> Recorder::idle_filters() const {
  std::vector<std::string> warnings;
  for (const std::string& name : range_.unmatched())
    warnings.push_back("between: '" + name + "' matched nothing; use a name as dump.json spells it");
  return warnings;
}

std::shared_ptr<Checker> make_recorder(std::shared_ptr<Context> context) {
  return std::make_shared<Recorder>(std::move(context));
}

}  // namespace freebench
