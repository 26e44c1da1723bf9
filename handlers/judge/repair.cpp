#include "handlers/judge/repair.h"

#include <boost/algorithm/string/join.hpp>
#include <filesystem>

#include "common/text.h"
#include "rules/runs.h"

namespace freebench::handlers {
namespace {

struct Repair {
  std::string name;
  std::function<bool(const rules::Kernel&)> covers;
  at::ScalarType dtype;
};

std::string name_of_lines(const rules::Sites& sites, const Place& blamed) {
  std::set<std::pair<std::string, int>> lines;
  for (const Place* each : sites) lines.emplace(each->file, each->line);
  lines.erase({blamed.file, blamed.line});
  if (lines.size() > 3)
    return "this line and the " + std::to_string(lines.size()) + " others that its error passes";
  std::vector<std::string> names{"this line"};
  for (const auto& [file, line] : lines)
    names.push_back((file == blamed.file ? "line " : std::filesystem::path(file).filename().string() + ':') +
                    std::to_string(line));
  const std::string last = names.back();
  names.pop_back();
  return names.empty() ? last : boost::join(names, ", ") + " and " + last;
}

std::vector<Repair> repairs_for(const rules::Cause& cause, const rules::Sites& sites, at::ScalarType widest) {
  const rules::Kernel& origin = *cause.origin;
  const at::ScalarType wider = origin.precision->roundoff > kFloat32.roundoff ? at::kFloat : widest;
  // A loss scale gives every gradient the range that a wider dtype would.
  if (lacks_loss_scale(cause.kind, origin.precision->name, origin.label.stage))
    return {
        {"backward", [](const rules::Kernel& each) { return each.label.stage == Stage::kBackward; }, wider}};
  std::set<std::string> modules;
  for (const Place* each : sites) modules.insert(each->module);
  const std::string& own = origin.label.place->module;
  return {
      {name_of_lines(sites, *origin.label.place),
       [&sites](const rules::Kernel& each) { return sites.contains(each.label.place); }, wider},
      {own.empty()
           ? "all the code around it"
           : "the module " + own + (modules.size() > 1 ? " and the others that its error passes" : ""),
       [modules](const rules::Kernel& each) { return modules.contains(each.label.place->module); }, widest}};
}

}  // namespace

void try_repair(Inquiry& inquiry, const Sink& sink, const rules::Sites& sites, rules::Cause& cause) {
  // These have measured advice of their own, or none that precision decides.
  if (sink.parts.empty() || cause.is_shared || cause.kind == Kind::kQuantization ||
      cause.kind == Kind::kCompiler || cause.origin->precision == &kFloat64)
    return;
  const at::ScalarType widest =
      sink.parts.front().wide.scalar_type() == at::kFloat ? at::kFloat : at::kDouble;
  const double before = sink.non_finite ? 1 : sink.error;
  std::string tried;
  for (const Repair& repair : repairs_for(cause, sites, widest)) {
    const std::optional<double> left = inquiry.repaired(sink, repair.covers, repair.dtype);
    if (!left) return;
    tried = "with " + repair.name + " in " + (repair.dtype == at::kFloat ? "float32" : "float64") +
            ", the error is " + relative_size(*left);
    if (!rules::is_much_worse(*left, before)) continue;
    cause.gain_of_repair =
        "In a replay " + tried +
        (sink.non_finite ? " and all values are finite." : " instead of " + relative_size(before) + '.');
    return;
  }
  cause.advice = "No repair was confirmed: in a replay " + tried + ". `freebench rescue` searches further.";
}

}  // namespace freebench::handlers
