#include <freebench/gradient_monitor.h>

#include <algorithm>
#include <cmath>
#include <functional>

#include "common/file_lock.h"
#include "common/files.h"
#include "common/npy.h"
#include "common/patterns.h"
#include "common/text.h"
#include "compare/statistics.h"
#include "intercept/internal_ops_guard.h"
#include "intercept/tensors.h"
#include "report/earlier_runs.h"

namespace freebench {
namespace {

using Cells = std::vector<std::string>;

Cells header(const MonitorOptions& options) {
  Cells cells{"param_name"};
  if (options.level == "L0") cells.emplace_back("MD5");  // msprobe's name for its CRC-32
  if (options.level == "L2") {
    std::string lower = "-inf";
    for (const double bound : options.bounds) {
      std::string upper = python_float(bound);
      if (upper.ends_with(".0")) upper.resize(upper.size() - 2);
      cells.push_back('(' + std::exchange(lower, upper).append(", ").append(upper) + ']');
    }
    cells.insert(cells.end(), {'(' + lower + ", inf)", "=0"});
  }
  cells.insert(cells.end(), {"max", "min", "norm", "shape"});
  return cells;
}

Cells row(const std::string& level, const std::string& name, const at::Tensor& gradient,
          const compare::Statistics& statistics) {
  Cells cells{as_text(name)};
  if (level == "L0") cells.push_back(hex_of(statistics.checksum));
  if (level == "L2") {
    const auto add_share = [&](std::int64_t count) {
      cells.push_back(python_float(static_cast<double>(count) / static_cast<double>(gradient.numel())));
    };
    std::int64_t below = 0;
    for (const std::int64_t at_most : statistics.at_most) add_share(at_most - std::exchange(below, at_most));
    add_share(gradient.numel() - statistics.summary.finite.nans - below);
    add_share(statistics.zeros);
  }
  cells.insert(cells.end(), {python_float(statistics.summary.max), python_float(statistics.summary.min),
                             python_float(statistics.summary.norm), '[' + joined(gradient.sizes()) + ']'});
  return cells;
}

/// A monitor's files are known by their names and beginnings: there are too many for a ledger.
bool is_monitors(const std::filesystem::path& file) {
  const std::string head = head_of(file, 64);
  return file.extension() == ".npy" ? is_array_of_directions(head)
                                    : head.find("param_name,") <= kByteOrderMark.size();
}

std::vector<std::filesystem::path> files_of_monitor(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> files = entries_of(folder, "grad_summary_+([0-9]).csv");
  for (const std::filesystem::path& step : entries_of(folder, "step+([0-9])")) {
    remove_drafts(step);
    std::ranges::move(entries_of(step, "*.npy"), std::back_inserter(files));
  }
  std::erase_if(files, std::not_fn(is_monitors));
  return files;
}

void write_over_own(const std::filesystem::path& file, std::string_view content) {
  if (std::filesystem::exists(file) && !is_monitors(file))
    throw std::system_error(EEXIST, std::generic_category(), file);
  write_file(file, content);
}

/// Writes the gradient's directions into `folder`, and returns its row of the summary.
Cells record_one(const MonitorOptions& options, const std::string& name, const at::Tensor& given,
                 const std::filesystem::path& folder, std::map<std::string, double>& scalars) {
  const at::Tensor gradient = given.is_sparse() ? given.to_dense() : given;
  if (const std::optional<Skip> reason = intercept::skip_reason(gradient)) {
    throw std::invalid_argument(std::string(kSkipNames.at(static_cast<std::size_t>(*reason))));
  }
  compare::StatisticsWanted wanted{.checksum = options.level == "L0", .directions = options.level != "L0"};
  if (options.level == "L2") wanted.bounds = options.bounds;
  const compare::Statistics statistics = compare::statistics(gradient, wanted);
  if (wanted.directions) {
    write_over_own(folder / (as_file_name(name) + ".npy"),
                   encode_array("|b1", gradient.sizes(), statistics.directions));
  }
  const compare::Summary& summary = statistics.summary;
  scalars["gradient_norm/" + name] = summary.norm;
  scalars["gradients/norm"] = std::hypot(scalars["gradients/norm"], summary.norm);
  scalars["gradients/largest"] = std::max({scalars["gradients/largest"], summary.max, -summary.min});
  return row(options.level, name, gradient, statistics);
}

}  // namespace

GradientMonitor::GradientMonitor(MonitorOptions options) : options_(std::move(options)) {
  validate(options_);
  options_.out = prepare_folder(options_.out);
}

std::vector<std::string> GradientMonitor::record(const Gradients& gradients, std::int64_t step,
                                                 int rank) const {
  std::map<std::string, double> unused;
  return record(gradients, step, rank, unused);
}

std::vector<std::string> GradientMonitor::record(const Gradients& gradients, std::int64_t step, int rank,
                                                 std::map<std::string, double>& scalars) const {
  std::vector<std::string> problems;
  if (!selects(options_.steps, step) || !selects(options_.ranks, rank)) return problems;
  const intercept::InternalOpsGuard internal;
  const std::filesystem::path folder = std::filesystem::path(options_.out) / ("rank" + std::to_string(rank));
  if (!has_begun_->exchange(true)) {
    try {
      const FileLock turn(options_.out, kLockTimeout);
      set_aside(options_.out, files_of_monitor(folder), /*may_join=*/true);
    } catch (const std::exception& error) {
      problems.push_back(std::string("could not move an earlier run's files (") + error.what() + ')');
    }
  }
  const auto fits = [](const std::string& glob, const std::string& name) {
    return glob == name || matches(glob, name);
  };
  for (const std::string& glob : options_.parameters) {
    if (std::ranges::any_of(gradients, [&](const auto& each) { return fits(glob, each.first); })) continue;
    problems.push_back("parameters: '" + glob + "' matched nothing; use the names of named_parameters()");
  }

  std::string table = std::string(kByteOrderMark) + csv_line(header(options_));
  for (const auto& entry : gradients) {
    const auto selects_it = [&](const std::string& glob) { return fits(glob, entry.first); };
    if (!options_.parameters.empty() && std::ranges::none_of(options_.parameters, selects_it)) continue;
    if (!entry.second.defined() || entry.second.numel() == 0) continue;
    try {
      table += csv_line(
          record_one(options_, entry.first, entry.second, folder / ("step" + std::to_string(step)), scalars));
    } catch (const std::exception& error) {
      problems.push_back("could not record the gradient of " + entry.first + " (" + error.what() + ')');
    }
  }
  try {
    write_over_own(folder / ("grad_summary_" + std::to_string(step) + ".csv"), table);
  } catch (const std::exception& error) {
    problems.push_back(std::string("could not write the gradient summary (") + error.what() + ')');
  }
  return problems;
}

}  // namespace freebench
