#include "common/lock.h"
#include "handlers/record/recorder.h"
#include "intercept/internal_ops_guard.h"
#include "intercept/operator_cache.h"
#include "intercept/traverse.h"

namespace freebench::record {

std::string Recorder::next_count(const std::string& name) {
  const auto lock = lock_unblocking_host(mutex_, *context_.host);
  return '.' + std::to_string(counts_[name]++);
}

bool Recorder::begin_whole_module(const ModuleCall& call, Open& open) {
  const Options& options = context_.options;
  const bool is_asked_for = !call.name.empty();
  if (!is_asked_for && ((options.level != "L0" && options.level != "mix") || open.hides_within)) return false;
  const Place& place = *context_.locator.here();
  const std::string& path = is_asked_for ? call.name : place.module;
  if (path.empty() && context_.host->has_aliases()) return false;  // msprobe leaves the outermost module out
  open.prefix =
      (files_.is_mindspore ? "Cell." : "Module.") + (path.empty() ? call.type : path + '.' + call.type);
  open.suffix = next_count(open.prefix);
  const std::string name = open.name("forward");
  open.selects_within = context_.filter.names_module(name) || open.selects_within;
  open.hides_within = is_asked_for;
  const bool is_selected = range_.begin(name) && (options.ops.empty() || open.selects_within) &&
                           (!context_.filter.needs_place() || context_.filter.selects_place(place));
  if (is_selected || is_asked_for) begin(open, place);
  return open.is_recorded;
}

bool Recorder::begin_function(const ModuleCall& call, Open& open) {
  const std::optional<Skip> skip =
      records_operators_
          ? begin_operator(intercept::opaque_operator(call.type, intercept::OpaqueCall::Sort::kKernel), open)
          : Skip::kFiltered;
  if (skip) context_.report.skipped(*skip);
  return open.is_recorded;
}

void Recorder::begin_module(const ModuleCall& call) {
  std::vector<Open>& around = this_thread().modules;
  Open open;
  if (!around.empty())
    open = {.selects_within = around.back().selects_within, .hides_within = around.back().hides_within};
  around.push_back(open);  // first, so that end_module finds one whatever happens here
  if (!context_.step_is_selected || files_.is_full()) return;
  if (call.is_function ? begin_function(call, open) : begin_whole_module(call, open)) {
    const intercept::InternalOpsGuard internal;
    for (const at::Tensor& each : intercept::tensors_in(std::array{call.arguments, call.keywords}))
      open.sources.emplace_back(each);
    for (const auto& parameter : call.parameters.toGenericDict()) {
      open.parameter_names.push_back(parameter.key().toStringRef());
      open.parameters.emplace_back(parameter.value().isTensor() ? parameter.value().toTensor()
                                                                : intercept::placeholder());
    }
    const std::string name = open.name("forward");
    const bool describes = context_.checks(Stage::kForward) && describer_.wants_inputs();
    open.inputs["input_args"] =
        (describes ? describer_.list(call.arguments, name + ".input") : Json::array());
    open.inputs["input_kwargs"] =
        (describes ? describer_.value(call.keywords, name + ".kwargs") : Json::object());
    if (!call.is_function)
      open.inputs["parameters"] =
          (describes ? describer_.value(call.parameters, name + ".parameters") : Json::object());
  }
  around.back() = std::move(open);
}

void Recorder::end_module(const c10::IValue& outputs) {
  std::vector<Open>& around = this_thread().modules;
  if (around.empty()) return;  // it began before the session
  Open open = std::move(around.back());
  around.pop_back();
  if (!open.prefix.empty()) range_.end(open.name("forward"));
  if (!open.is_recorded || !context_.step_is_selected) return;
  const intercept::InternalOpsGuard internal;
  Last last = end(std::move(open), outputs);
  if (context_.checks(Stage::kForward)) add(std::move(last.forward));
}

void Recorder::save(const std::string& name, const c10::IValue& value, bool with_gradients) {
  if (!context_.step_is_selected || files_.is_full()) return;
  const intercept::InternalOpsGuard internal;
  const std::string tail = next_count(name + ".debug") + ".debug";
  add({.name = name + tail, .value = describer_.value(value, name + tail), .is_saved = true});
  if (with_gradients)
    gradients_.tap(intercept::tensors_in({&value, 1}),
                   saved_reader(sink_, {.name = name + "_grad" + tail, .is_saved = true}, value));
}

}  // namespace freebench::record
