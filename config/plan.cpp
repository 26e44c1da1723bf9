#include <freebench/plan.h>

#include "common/files.h"
#include "common/formats.h"
#include "common/patterns.h"
#include "config/filter.h"
#include "config/settings.h"
#include "config/source_lines.h"

namespace freebench {
namespace {

/// Only `*` is special in a plan, so that any module's own name matches it.
std::string glob_of(const std::string& name) {
  const std::size_t star = name.find('*');
  return star == std::string::npos
             ? literal_glob(name)
             : literal_glob(name.substr(0, star)) + '*' + glob_of(name.substr(star + 1));
}

constexpr std::int64_t kFormat = 3;

/// A plan is written in the first format that can hold it.
int format_of(const Plan& plan) {
  const auto is_new = [](const PlannedModule& each) {
    return each.stays_wide || !each.lines.empty() || each.dtype == "bfloat16";
  };
  if (!plan.updates.empty() || std::ranges::any_of(plan.modules, is_new)) return 3;
  return plan.lowered.empty() ? 1 : 2;
}

std::string checked_lines(const Setting& setting, const std::string& text) {
  try {
    const SourceLines checked(text);
  } catch (const std::invalid_argument& error) {
    setting.refuse(error.what());
  }
  return text;
}

PlannedUpdate read_update(const Setting& item) {
  PlannedUpdate update;
  if (!item.is_map()) {
    item.read(update.name);
    return update;
  }
  for (const Setting& each : item.entries({"name", "by", "state"})) {
    if (each.name() == "name") each.read(update.name);
    if (each.name() == "by") update.by = each.choice({"compensated", "wide", "stochastic"});
    if (each.name() == "state") each.read(update.state);
  }
  if (update.name.empty()) item.refuse("an entry of `updates` has no `name`; give the parameter's");
  return update;
}

std::vector<std::pair<std::string, std::string>> read_statements(const Setting& lines) {
  std::vector<std::pair<std::string, std::string>> statements;
  for (const Setting& item : lines.items()) {
    auto& [place, source] = statements.emplace_back();
    if (!item.is_map()) item.read(place);
    for (const Setting& each : item.is_map() ? item.entries({"at", "source"}) : std::vector<Setting>())
      each.read(each.name() == "at" ? place : source);
    checked_lines(item, place);
  }
  return statements;
}

LoweredModule read_lowered(const Setting& item) {
  std::vector<std::string> formats;
  formats.reserve(std::size(kRecipes));
  for (const Recipe& recipe : kRecipes) formats.emplace_back(recipe.name);
  LoweredModule module;
  for (const Setting& each : item.entries({"name", "to"})) {
    each.name() == "name" ? each.read(module.name) : void(module.to = each.choice(formats));
  }
  if (module.name.empty() || module.to.empty()) item.refuse("an entry of `lowered` needs `name` and `to`");
  return module;
}

PlannedModule read_module(const Setting& item) {
  PlannedModule module;
  if (!item.is_map()) {
    item.read(module.name);
    return module;
  }
  for (const Setting& each : item.entries({"name", "dtype", "returns", "lines", "stays_wide"})) {
    if (each.name() == "name") each.read(module.name);
    if (each.name() == "dtype") module.dtype = each.choice({"bfloat16", "float32", "float64"});
    if (each.name() == "lines") module.lines = read_statements(each);
    if (each.name() == "stays_wide") each.read(module.stays_wide);
    if (each.name() != "returns") continue;
    for (const Setting& dtype : each.items()) {
      module.returns.push_back(dtype.choice({"float16", "bfloat16", "float32", "float64"}));
    }
  }
  if (module.name.empty()) item.refuse("an entry has no `name`; give the module's path");
  return module;
}

std::string read_lines(const Setting& item) {
  std::string text;
  item.read(text);
  return checked_lines(item, text);
}

void write_module(YAML::Emitter& yaml, const PlannedModule& module) {
  yaml << YAML::BeginMap << "name" << module.name << "dtype" << module.dtype;
  if (!module.returns.empty()) yaml << "returns" << YAML::Flow << module.returns;
  if (module.stays_wide) yaml << "stays_wide" << true;
  if (!module.lines.empty()) {
    yaml << "lines" << YAML::BeginSeq;
    for (const auto& [place, source] : module.lines)
      yaml << YAML::BeginMap << "at" << place << "source" << source << YAML::EndMap;
    yaml << YAML::EndSeq;
  }
  yaml << YAML::EndMap;
}

void write_update(YAML::Emitter& yaml, const PlannedUpdate& update) {
  yaml << YAML::Flow << YAML::BeginMap << "name" << update.name << "by" << update.by;
  if (!update.state.empty()) yaml << "state" << update.state;
  yaml << YAML::EndMap;
}

}  // namespace

Plan load_plan(const std::filesystem::path& file) {
  const Setting document = Setting::load(file, "plan");
  // The format comes first: a newer one may have keys that this version does not know.
  for (const Setting& each : document.entries()) {
    std::int64_t format = kFormat;
    if (each.name() == "format") each.read(format);
    if (format < 1 || format > kFormat)
      each.refuse("this freebench reads plans of formats 1 to 3, not " + std::to_string(format) +
                  "; upgrade it");
  }
  Plan plan;
  for (const Setting& each : document.entries({"format", "modules", "lines", "lowered", "updates"})) {
    for (const Setting& item : each.items()) {
      if (each.name() == "modules") plan.modules.push_back(read_module(item));
      if (each.name() == "lowered") plan.lowered.push_back(read_lowered(item));
      if (each.name() == "lines") plan.lines.push_back(read_lines(item));
      if (each.name() == "updates") plan.updates.push_back(read_update(item));
    }
  }
  if (!document.has("format")) document.refuse("a plan begins with `format: 1`");
  if (plan.modules.empty() && plan.lines.empty() && plan.lowered.empty() && plan.updates.empty())
    document.refuse("the plan keeps nothing wide; list `modules`, `lines` or `updates`");
  return plan;
}

Options with_plan(Options options) {
  if (options.plan.empty()) return options;
  const Plan plan = load_plan(options.plan);
  if (!plan.lowered.empty())
    throw std::invalid_argument("plan: " + std::filesystem::path(options.plan).string() +
                                " lowers modules, which the engine cannot; use freebench.apply(model, plan)");
  if (plan.modules.empty() && plan.lines.empty()) return options;  // `updates` are the front's to apply
  options.handler = "fix";
  for (const PlannedModule& module : plan.modules) {
    if (module.name != "*" || module.lines.empty()) {
      options.modules.push_back(glob_of(module.name));
      continue;
    }
    for (const auto& [place, source] : module.lines) options.lines.push_back(place);
  }
  options.lines.insert(options.lines.end(), plan.lines.begin(), plan.lines.end());
  return options;
}

void save_plan(const Plan& plan, const std::filesystem::path& file) {
  YAML::Emitter yaml;
  yaml << YAML::Comment(
      plan.lowered.empty()
          ? "What freebench keeps wide. Use it with `freebench run --plan`, or with freebench.apply."
          : "What freebench would lower. Try it with freebench.apply.");
  yaml << YAML::BeginMap << "format" << format_of(plan) << "modules"
       << (plan.modules.empty() ? YAML::Flow : YAML::Block) << YAML::BeginSeq;
  for (const PlannedModule& module : plan.modules) write_module(yaml, module);
  yaml << YAML::EndSeq << "lines" << (plan.lines.empty() ? YAML::Flow : YAML::Block) << plan.lines;
  if (!plan.lowered.empty()) {
    yaml << "lowered" << YAML::BeginSeq;
    for (const LoweredModule& module : plan.lowered)
      yaml << YAML::Flow << YAML::BeginMap << "name" << module.name << "to" << module.to << YAML::EndMap;
    yaml << YAML::EndSeq;
  }
  if (!plan.updates.empty()) {
    yaml << "updates" << YAML::BeginSeq;
    for (const PlannedUpdate& update : plan.updates) write_update(yaml, update);
    yaml << YAML::EndSeq;
  }
  yaml << YAML::EndMap;
  write_file(prepare_folder(file.has_parent_path() ? file.parent_path() : ".") / file.filename(),
             std::string(yaml.c_str()) + '\n');
}

}  // namespace freebench
