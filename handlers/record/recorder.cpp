#include "handlers/record/recorder.h"

#include <ATen/core/jit_type.h>
#include <c10/core/GradMode.h>

#include "common/lock.h"
#include "intercept/subclasses.h"
#include "intercept/tensors.h"
#include "intercept/traverse.h"

namespace freebench::record {
namespace {

c10::IValue as_list(std::span<const c10::IValue> values) {
  if (values.size() == 1 && values.front().isList()) return values.front();
  return c10::ivalue::Tuple::create(std::vector(values.begin(), values.end()));
}

/// Why no call of the operator is recorded.
std::optional<Skip> never_recorded(const Operator& op) {
  if (op.skip == Skip::kView || op.skip == Skip::kBookkeeping) return op.skip;
  return op.is(Family::kUninitialised) ? std::optional(Skip::kFactory) : std::nullopt;
}

/// What a call gives that changes its arguments and returns nothing.
std::vector<at::Tensor> written_by(const intercept::Call& call) {
  std::vector<at::Tensor> written;
  for (std::size_t i = 0; i < call.values().size() && call.op().returns_argument.empty(); ++i) {
    if (call.op().arguments[i].use != Argument::Use::kRead)
      std::ranges::move(intercept::tensors_in(call.values().subspan(i, 1)), std::back_inserter(written));
  }
  return written;
}

const bool kRecord = handlers::add_handler("record", {.traits = {.runs_again = false}});

}  // namespace

Entry Recorder::Open::entry(const std::string& stage, Json value) const {
  const bool is_forward = stage == "forward";
  return {.name = name(stage),
          .value = std::move(value),
          .parent = parent_prefix.empty()
                        ? ""
                        : parent_prefix + (is_forward ? ".forward" : ".backward") + parent_suffix,
          .stack = is_forward ? stack : nullptr};
}

Recorder::Recorder(handlers::Context& context)
    : context_(context),
      records_operators_(context_.options.level == "L1" || context_.options.level == "mix"),
      files_(context_.options, context_.output, context_.queue, context_.report,
             context_.host->framework() == "mindspore"),
      describer_(context_.options, files_, context_.queue, [this] { return context_.locator.step(); }),
      sink_{.describer = describer_, .add = [this](Entry entry) { add(std::move(entry)); }},
      gradients_(context_.report),
      range_(context_.options.between) {}

Recorder::Thread& Recorder::this_thread() {
  const auto lock = lock_unblocking_host(mutex_, *context_.host);
  return threads_[std::this_thread::get_id()];
}

void Recorder::add(Entry entry) {
  const auto lock = lock_unblocking_host(mutex_, *context_.host);
  for (auto& [id, thread] : threads_) add_last(thread);
  if (files_.is_full()) return context_.report.skipped(Skip::kRecordFull);
  files_.add(std::move(entry), context_.locator.step());
}

void Recorder::add_last(Thread& thread) {
  const auto lock = lock_unblocking_host(mutex_, *context_.host);
  std::optional<Last> last = std::exchange(thread.last, std::nullopt);
  if (last && context_.checks(Stage::kForward)) files_.add(std::move(last->forward), context_.locator.step());
}

void Recorder::begin(Open& call, const Place& place) {
  const std::vector<Open>& around = this_thread().modules;
  if (const auto parent = std::ranges::find_if(around.rbegin(), around.rend(), &Open::is_recorded);
      parent != around.rend()) {
    call.parent_prefix = parent->prefix;
    call.parent_suffix = parent->suffix;
  }
  call.is_recorded = true;
  call.stack = context_.host->stack();
  call.place = object(3);
  call.place["module"] = place.module;
  call.place["file"] = place.file;
  call.place["line"] = place.line;
  const bool recomputes = intercept::running_node() && context_.locator.current_stage() == Stage::kForward;
  call.marks["is_recompute"] = recomputes;
  // With gradients on, it is an optimizer's closure.
  if (call.stack != nullptr && !call.stack->phase.empty() &&
      (call.stack->phase != "optimizer" || !c10::GradMode::is_enabled()))
    call.marks["phase"] = call.stack->phase;
  call.first_node = intercept::next_node().sequence;
}

Recorder::Last Recorder::end(Open call, const c10::IValue& outputs) {
  Last last;
  if (context_.checks(Stage::kForward)) {
    Json value = object();
    // Under msprobe's names, a later operator may continue this call.
    for (auto& [key, member] : call.inputs.get_ref<Json::object_t&>())
      value[key] = context_.locator.has_aliases() ? member : std::move(member);
    value["output"] = describer_.wants_outputs() ? describer_.list(outputs, call.name("forward") + ".output",
                                                                   !call.writes_uninitialised)
                                                 : Json::array();
    value.update(call.marks);
    value.update(call.place);
    last.forward = call.entry("forward", std::move(value));
  }
  if (context_.checks(Stage::kBackward) && intercept::next_node().sequence != call.first_node) {
    const std::vector<at::Tensor> results = intercept::tensors_in({&outputs, 1});
    if (!call.parameters.empty() && describer_.wants_outputs()) {
      gradients_.tap(call.parameters, results, call.first_node,
                     parameters_reader(sink_, call.entry("parameters_grad", {}), call.parameter_names));
    }
    last.tapping = gradients_.tap(
        call.sources, results, call.first_node,
        backward_reader(sink_, call.entry("backward", call.place), call.sources.size(), results.size()));
  }
  last.call = std::move(call);
  return last;
}

std::optional<Skip> Recorder::ignores(const Operator& op) const {
  if (files_.is_full()) return Skip::kRecordFull;
  if (!records_operators_) return Skip::kFiltered;
  return op.is(Family::kUninitialised) ? std::nullopt : never_recorded(op);
}

std::optional<Skip> Recorder::begin_operator(const Operator& op, Open& call) {
  const std::vector<Open>& around = this_thread().modules;
  if (const std::optional<Skip> skip = never_recorded(op)) return skip;
  if (!around.empty() && around.back().hides_within) return Skip::kWithinRecorded;
  // Autograd's own calls are recorded as the backward of the calls that they serve. Others count as forward.
  const std::optional<intercept::RunningNode> node = intercept::running_node();
  if (node && !node->is_custom && op.skip != Skip::kCollective && !intercept::Subclasses::are_entered() &&
      !context_.locator.runs_user_code())
    return Skip::kWithinRecorded;
  const Place* place = context_.locator.here();
  // Threads that load weights or data do so in an order that differs from run to run.
  if (place->module.empty() && intercept::is_joined_thread()) return Skip::kOtherThread;
  Label label = context_.locator.label(op, Stage::kForward);
  label.place = place;
  call.prefix = label.alias.empty() ? *op.name + '.' + std::to_string(label.ordinal) : label.alias;
  const bool is_in_range = range_.begin(call.name("forward"));
  range_.end(call.name("forward"));
  const bool by_operator = context_.filter.selects_operator(label);
  const bool by_place = !context_.filter.needs_place() || context_.filter.selects_place(*place);
  const bool is_selected = (by_operator && by_place) || (!around.empty() && around.back().selects_within);
  if (!is_in_range || !is_selected) return Skip::kFiltered;
  begin(call, *label.place);
  return std::nullopt;
}

std::optional<Skip> Recorder::begin_call(const intercept::Call& call, Open& open) {
  open.writes_uninitialised = uninitialised_.fills_in_part(call) || call.arrives_later();
  if (const std::optional<Skip> skip = begin_operator(call.op(), open)) return skip;
  const intercept::InternalOpsGuard internal;
  Thread& thread = this_thread();
  if (const auto lock = lock_unblocking_host(mutex_, *context_.host);
      thread.last && thread.last->call.prefix == open.prefix) {
    Gradients::cancel(thread.last->tapping);
    open = std::move(thread.last->call);
    thread.last.reset();
    if (open.inputs.contains("operator")) open.inputs["operator"] = nullptr;  // it has several
    context_.report.skipped(Skip::kWithinRecorded);
  } else {
    add_last(thread);
    for (const at::Tensor& each : intercept::tensors_in(call.values())) {
      if (!each.unsafeGetTensorImpl()->is_wrapped_number()) open.sources.emplace_back(each);
    }
    if (context_.checks(Stage::kForward))
      describer_.add_inputs(open.inputs, call, open.name("forward"), open.writes_uninitialised);
  }
  open.written = written_by(call);
  return std::nullopt;
}

void Recorder::on_skipped(const intercept::Call& call) {
  if (call.op().is(Family::kUninitialised)) uninitialised_.add_results(call);
}

void Recorder::end_call(const intercept::Call& call, Open open) {
  const intercept::InternalOpsGuard internal;
  if (!context_.checks(Stage::kForward)) context_.report.skipped(Skip::kOtherStage);
  const c10::IValue outputs =
      call.values().empty() ? c10::IValue(std::exchange(open.written, {})) : as_list(call.values());
  Last last = end(std::move(open), outputs);
  const auto lock = lock_unblocking_host(mutex_, *context_.host);
  Thread& thread = this_thread();
  thread.last = std::move(last);
  if (!context_.locator.has_aliases()) add_last(thread);
}

intercept::Collectives::OnArrival Recorder::on_transfer(const intercept::Transfer& transfer) {
  Open call;
  std::optional<Skip> skip =
      context_.checks(Stage::kForward) ? begin_operator(*transfer.op, call) : Skip::kOtherStage;
  if (skip) {
    context_.report.skipped(*skip);
    return nullptr;
  }
  const std::vector<at::Tensor> none;
  call.inputs["input_args"] =
      describer_.list(describer_.wants_inputs() ? transfer.sent : none, call.name("forward") + ".input");
  call.inputs["input_kwargs"] = Json::object();
  return [this, call, none](const intercept::Transfer& done, bool has_arrived) mutable {
    if (!has_arrived) call.marks["is_unfinished"] = true;
    call.first_node = intercept::next_node().sequence;  // it has no backward
    add(end(std::move(call), has_arrived ? done.received : none).forward);
  };
}

void Recorder::write_out(bool close) {
  gradients_.flush(close);
  const auto lock = lock_unblocking_host(mutex_, *context_.host);
  for (auto& [id, thread] : threads_) add_last(thread);
  context_.queue.flush();
  files_.flush(close);
  if (close) counts_.clear();
}

void Recorder::end_step() {
  range_.end_step();
  write_out(/*close=*/true);
}

std::vector<std::string> Recorder::unmatched() const {
  std::vector<std::string> warnings;
  for (const std::string& name : range_.unmatched())
    warnings.push_back("between: '" + name + "' matched nothing; use a name as dump.json spells it");
  return warnings;
}

}  // namespace freebench::record
