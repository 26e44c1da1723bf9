// The lists of options, and the rules on which go together.
#include <freebench/gradient_monitor.h>
#include <freebench/options.h>

#include "config/fields.h"
#include "config/registered.h"
#include "config/suppression.h"

namespace freebench {
namespace {

using fields::field;
using fields::Names;
using fields::refuse;

constexpr auto kOptions = boost::hana::make_tuple(
    field("perturb", &Options::perturb, "how the second run differs from the first; several layers are swept",
          registered::layer_names, true),
    field("handler", &Options::handler, "what is done with the second result", registered::handler_names),
    field("stage", &Options::stage, "which pass is checked",
          [] { return Names{"forward", "backward", "both"}; }),
    field("criterion", &Options::criterion, "when a difference is a finding",
          [] { return Names{"calibrated", "ratio"}; }),
    field("ops", &Options::ops, "check only these operators: names or globs, such as linear,*norm*"),
    field("modules", &Options::modules,
          "check only within these modules: paths or globs, such as layers.*.mlp"),
    field("lines", &Options::lines,
          "check only at these source lines, and within `modules`, such as model.py:42-45"),
    field("steps", &Options::steps, "check only these steps, counted from 0, such as 0,4-6"),
    field("ranks", &Options::ranks, "check only on these ranks, such as 0,4-6"),
    field("budget", &Options::budget,
          "the time that checking may add, such as 5%; steps are sampled to hold it"),
    field("catch_nan", &Options::catch_nan,
          "scan every step for NaNs and infinities, cheaply; by itself it is the only check"),
    field("stop_on_nan", &Options::stop_on_nan,
          "that, and stop the run before the optimizer spoils the weights"),
    field("eager", &Options::eager,
          "turn torch.compile off, so that the operators which it would fuse are checked"),
    field("out", &Options::out, "the folder for the report"),
    field("tensorboard", &Options::tensorboard,
          "a folder for TensorBoard, which gets the figures of each step"),
    field("quiet", &Options::quiet, "print no summary"),
    field("tolerance", &Options::tolerance,
          "the relative error that passes, such as 0.01 or 0.01,softmax=0.1"),
    field("ignore", &Options::ignore,
          "known findings, which become notes, such as model.py:42 or 'op=softmax kind=rounding'"),
    field("explain", &Options::explain,
          "split the error of every checked step among the lines that cause it"),
    field("trace", &Options::trace,
          "keep what `freebench same` compares another run with; twins then cross collectives"),
    field("fuzz", &Options::fuzz,
          "at checked steps, also try the model on altered batches, with half of the budget or else 5% more "
          "time"),
    field("twin_dtype", &Options::twin_dtype, "the dtype of the shadow's twins",
          [] { return Names{"auto", "float32", "float64"}; }),
    field("twin_memory", &Options::twin_memory,
          "the most memory that the shadow may take, such as 4GiB; the rest is moved (default: by what the "
          "job leaves free)"),
    field("reproducer_size", &Options::reproducer_size,
          "the most that all reproducers may take (default: 256MiB)"),
    field("save_on_host", &Options::save_on_host, "hold the inputs that wait for backward in host memory"),
    field("preheat_steps", &Options::preheat_steps, "the steps in which handler preheat learns"),
    field("preheat_samples", &Options::preheat_samples,
          "the most calls of one operator that it samples in a step"),
    field("limits", &Options::limits, "the report.json of a preheat run, whose ratio limits to use"),
    field("plan", &Options::plan, "a rescue plan, whose modules and lines are kept wide"),
    field("record", &Options::record, "what handler record keeps of each tensor",
          [] { return Names{"statistics", "checksums", "tensors", "shapes"}; }),
    field("level", &Options::level, "it records modules, operators, both, or only what is saved",
          [] { return Names{"L0", "L1", "mix", "debug"}; }),
    field("sides", &Options::sides, "which side of each call it records",
          [] { return Names{"input", "output", "both"}; }),
    field("between", &Options::between,
          "record only from one call or module to another, such as aten.linear.2,aten.gelu.5"),
    field("overflow_nums", &Options::overflow_nums,
          "record only so many calls, of those with a NaN or an infinity; -1 for all of those"),
    field("tensor_list", &Options::tensor_list,
          "also keep the tensors of the calls whose names hold one of these"),
    field("record_size", &Options::record_size, "the most that recorded tensors may take (default: 10GiB)"));

constexpr auto kMonitorOptions = boost::hana::make_tuple(
    field("level", &MonitorOptions::level, "", [] { return Names{"L0", "L1", "L2"}; }),
    field("parameters", &MonitorOptions::parameters), field("bounds", &MonitorOptions::bounds),
    field("steps", &MonitorOptions::steps), field("ranks", &MonitorOptions::ranks),
    field("out", &MonitorOptions::out), field("tensorboard", &MonitorOptions::tensorboard));

template <class Parsed>
void check_each(const char* name, const Names& texts) {
  try {
    for (const std::string& text : texts) const Parsed parsed(text);
  } catch (const std::invalid_argument& error) {
    refuse(name, error.what());
  }
}

void check_recording(const Options& options) {
  const Options plain;
  if (options.handler != "record") {
    for (const auto& [name, is_set] : {std::pair{"record", options.record != plain.record},
                                       {"level", options.level != plain.level},
                                       {"sides", options.sides != plain.sides},
                                       {"between", !options.between.empty()},
                                       {"tensor_list", !options.tensor_list.empty()},
                                       {"overflow_nums", options.overflow_nums.value != 0}}) {
      if (is_set)
        refuse(name, "it is for handler 'record', and the handler is '" + options.handler +
                         "'; set handler to record");
    }
    return;
  }

  if (!options.between.empty() && options.between.size() != 2)
    refuse("between", "expected two names, such as aten.linear.2,aten.gelu.5, got " +
                          std::to_string(options.between.size()));
}

/// Every rank must follow all of the same steps.
void check_tracing(const Options& options) {
  const Options plain;
  for (const auto& [name, is_set] : {std::pair{"handler", options.handler != plain.handler},
                                     {"perturb", options.perturb != plain.perturb},
                                     {"stage", options.stage != plain.stage},
                                     {"budget", options.budget.value > 0},
                                     {"ranks", !options.ranks.empty()},
                                     {"ops", !options.ops.empty()},
                                     {"modules", !options.modules.empty()},
                                     {"lines", !options.lines.empty()},
                                     {"plan", !options.plan.empty()}}) {
    if (options.trace && is_set)
      refuse(name,
             "a trace follows whole steps, on every rank; leave it out, and choose the steps with `steps`");
  }
}

void check_fuzzing(const Options& options) {
  if (options.fuzz && (options.handler != Options().handler || !options.plan.empty() || options.trace))
    refuse("fuzz", "it goes with handler 'check', and neither with a plan nor with a trace; run those apart");
}

/// The one place that refuses a layer, a handler and options which do not go together.
void check_combinations(const Options& options) {
  const HandlerTraits handler = registered::handler(options.handler);
  const std::string named = "'" + options.handler + "'";
  const Names layers = split_layers(options.perturb);
  const bool carries_errors = std::ranges::any_of(layers, &LayerTraits::carries_errors, registered::layer);
  if (!handler.runs_again && (options.perturb != Options().perturb || !options.plan.empty()))
    refuse("handler", named + " runs nothing a second time; leave perturb and plan at their defaults");
  if (options.budget.value > 0 && (!handler.only_checks || !options.plan.empty())) {
    refuse("budget", "it leaves steps out by the clock, and " +
                         (options.plan.empty() ? "handler " + named : "a plan") +
                         " needs the same steps in every run; choose them with `steps` instead");
  }
  if (!options.plan.empty() && (!carries_errors || options.stage == "backward")) {
    refuse("plan",
           "a plan is applied by the shadow, from forward on; leave perturb and stage at their defaults");
  }
  if (layers.size() > 1) {
    if (carries_errors || !handler.only_checks || !options.limits.empty()) {
      refuse("perturb", "'" + options.perturb +
                            "' is a sweep, which only checks, and takes only one-operator layers; run the "
                            "shadow, fix, preheat or `limits` by itself");
    }
    return;
  }
  if (carries_errors && (options.criterion == "ratio" || handler.learns_ratio || !options.limits.empty())) {
    refuse("perturb",
           "criterion 'ratio', handler 'preheat' and `limits` judge one operator at a time, and '" +
               options.perturb +
               "' carries errors from one to the next; set perturb to a layer such as improve_precision");
  }
  const Expectation expectation = registered::layer(options.perturb).expectation;
  if (handler.substitutes && expectation != Expectation::kWider && expectation != Expectation::kReference) {
    refuse("handler", named + " substitutes the second result, and that of perturb '" + options.perturb +
                          "' is no better than the first; use shadow, improve_precision or to_cpu");
  }
  if (handler.substitutes && options.stage == "backward") {
    refuse("stage", "handler " + named +
                        " substitutes forward results, and has nothing to substitute in 'backward' alone; "
                        "use forward or both");
  }
  if (handler.learns_ratio &&
      (expectation == Expectation::kReference || expectation == Expectation::kIdentical)) {
    refuse("handler", named + " learns a ratio limit, and perturb '" + options.perturb +
                          "' has a fixed one; use improve_precision, add_noise, bit_noise or change_value");
  }
}

}  // namespace

Options load_options(const std::filesystem::path& file) {
  Options options;
  for (const Setting& setting : Setting::load(file).entries()) fields::read(kOptions, setting, options);
  return options;
}

bool is_empty_config(const std::filesystem::path& file) { return Setting::load(file).is_null(); }

void set_option(Options& options, std::string_view name, std::string_view value) {
  fields::read(kOptions, Setting::parse(std::string(name), value), options);
}

void set_option(MonitorOptions& options, std::string_view name, std::string_view value) {
  fields::read(kMonitorOptions, Setting::parse(std::string(name), value), options);
}

void validate(const Options& options) {
  fields::check(kOptions, options);
  check_each<Suppression>("ignore", options.ignore);
  check_each<SourceLines>("lines", options.lines);
  check_recording(options);
  check_tracing(options);
  check_fuzzing(options);
  check_combinations(options);
  registered::check_environment();
}

void validate(const MonitorOptions& options) { fields::check(kMonitorOptions, options); }

std::vector<OptionHelp> option_help() { return fields::help(kOptions); }

}  // namespace freebench
