// The list of options. Parsing, validation and help all derive from it.
#include <freebench/options.h>

#include <boost/hana/for_each.hpp>
#include <boost/hana/tuple.hpp>
#include <stdexcept>

#include "compare/route.h"
#include "handlers/handler.h"
#include "perturb/layers.h"
#include "session/settings.h"
#include "session/spelling.h"

namespace freebench {
namespace {

namespace hana = boost::hana;
using Names = std::vector<std::string>;

template <class T>
struct Field {
  const char* name;
  T Options::* member;
  const char* help;
  Names (*choices)();
};

template <class T>
constexpr Field<T> field(const char* name, T Options::* member, const char* help,
                         Names (*choices)() = nullptr) {
  return {name, member, help, choices};
}

constexpr auto kFields = hana::make_tuple(
    field("perturb", &Options::perturb, "how the second run differs from the first", perturb::layer_names),
    field("handler", &Options::handler, "what is done with the second result", handlers::handler_names),
    field("stage", &Options::stage, "which pass is checked", [] { return Names{"forward"}; }),
    field("criterion", &Options::criterion, "when a difference is a finding", [] { return Names{"ratio"}; }),
    field("ops", &Options::ops, "check only these operators: names or globs, such as linear,*norm*"),
    field("modules", &Options::modules,
          "check only within these modules: paths or globs, such as layers.*.mlp"),
    field("steps", &Options::steps, "check only these steps, counted from 0, such as 0,4-6"),
    field("ranks", &Options::ranks, "check only on these ranks, such as 0,4-6"),
    field("out", &Options::out, "the folder for the report"),
    field("quiet", &Options::quiet, "print no summary"));

Names field_names() {
  Names names;
  hana::for_each(kFields, [&](const auto& each) { names.emplace_back(each.name); });
  return names;
}

void read(const Setting& setting, Options& options) {
  hana::for_each(kFields, [&]<class T>(const Field<T>& each) {
    if (setting.name() != each.name) return;
    T value = Options().*each.member;
    if (!setting.is_null()) setting.read(value);
    if constexpr (std::is_same_v<T, std::string>) {
      if (each.choices != nullptr && !setting.is_null()) value = setting.choice(each.choices());
    }
    options.*each.member = std::move(value);
  });
}

[[noreturn]] void refuse(const std::string& name, const std::string& problem) {
  throw std::invalid_argument(name + ": " + problem);
}

template <class T>
void check(const Field<T>& /*field*/, const T& /*value*/) {}

void check(const Field<std::string>& each, const std::string& value) {
  if (value.empty()) refuse(each.name, "expected a text, got an empty one");
  if (each.choices != nullptr && std::ranges::count(each.choices(), value) == 0) {
    refuse(each.name, "unknown value '" + value + "'; " + suggest(value, each.choices()));
  }
}

void check(const Field<std::vector<Range>>& each, const std::vector<Range>& ranges) {
  for (const Range& range : ranges) {
    if (range.first < 0 || range.last < range.first) {
      refuse(each.name, "{" + std::to_string(range.first) + ", " + std::to_string(range.last) +
                            "} is not a rising range from 0 up, such as {4, 6}");
    }
  }
}

void check_combinations(const Options& options) {
  const Expectation expectation = perturb::find_layer(options.perturb)->expectation();
  if (options.handler == "fix" && expectation != Expectation::kWider &&
      expectation != Expectation::kReference) {
    refuse("handler", "'fix' substitutes the second result, and that of perturb '" + options.perturb +
                          "' is no better than the first; use improve_precision or to_cpu");
  }
}

}  // namespace

Options load_options(const std::filesystem::path& file) {
  Options options;
  for (const Setting& setting : Setting::load(file).entries(field_names())) read(setting, options);
  return options;
}

void set_option(Options& options, std::string_view name, std::string_view value) {
  const Names names = field_names();
  if (std::ranges::count(names, name) == 0)
    refuse(std::string(name), "unknown option; " + suggest(name, names));
  read(Setting::parse(std::string(name), value), options);
}

void validate(const Options& options) {
  hana::for_each(kFields, [&](const auto& each) { check(each, options.*each.member); });
  check_combinations(options);
  compare::default_route();
}

std::vector<OptionHelp> option_help() {
  std::vector<OptionHelp> help;
  hana::for_each(kFields, [&]<class T>(const Field<T>& each) {
    std::string text = each.help;
    if constexpr (std::is_same_v<T, std::string>) {
      const char* separator = ": ";
      for (const std::string& choice : each.choices != nullptr ? each.choices() : Names{}) {
        text += std::exchange(separator, ", ") + choice;
      }
      if (const Options defaults; !(defaults.*each.member).empty())
        text += " (default: " + defaults.*each.member + ')';
    }
    help.push_back({.name = each.name, .text = text, .is_switch = std::is_same_v<T, bool>});
  });
  return help;
}

}  // namespace freebench
