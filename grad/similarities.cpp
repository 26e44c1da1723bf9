#include <freebench/gradient_monitor.h>

#include <charconv>
#include <cmath>
#include <limits>
#include <numeric>
#include <set>
#include <stdexcept>

#include "common/files.h"
#include "common/npy.h"
#include "common/own_files.h"
#include "common/text.h"
#include "rules/runs.h"

namespace freebench {
namespace {

namespace fs = std::filesystem;

constexpr double kAbsent = std::numeric_limits<double>::quiet_NaN();

/// The numbers N for which both folders hold a folder named `prefix`N.
std::set<std::int64_t> shared_numbers(const fs::path& first, const fs::path& second,
                                      const std::string& prefix) {
  std::set<std::int64_t> numbers;
  for (const fs::directory_entry& entry : fs::directory_iterator(first)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(prefix) || !entry.is_directory() || !fs::is_directory(second / name)) continue;
    std::int64_t number = -1;
    std::from_chars(name.data() + prefix.size(), name.data() + name.size(), number);
    if (name == prefix + std::to_string(number)) numbers.insert(number);
  }
  return numbers;
}

Similarities compare_rank(const fs::path& first, const fs::path& second) {
  const std::set<std::int64_t> steps = shared_numbers(first, second, "step");
  Similarities result{.steps = {steps.begin(), steps.end()}};
  std::map<std::string, std::vector<double>> by_parameter;
  for (const std::int64_t step : steps) {
    const std::string folder = "step" + std::to_string(step);
    double all_equal = 0;
    double all = 0;
    for (const fs::directory_entry& entry : fs::directory_iterator(first / folder)) {
      const fs::path& file = entry.path();
      if (file.extension() != ".npy") continue;
      std::vector<double>& shares =
          by_parameter.try_emplace(file.stem(), steps.size(), kAbsent).first->second;
      const fs::path other = second / folder / file.filename();
      if (!fs::exists(other)) continue;
      const Directions a = read_directions(file);
      const Directions b = read_directions(other);
      if (a.shape != b.shape) {
        throw std::invalid_argument(file.string() + " has shape (" + a.shape + ") and " + other.string() +
                                    " has (" + b.shape + "); compare two runs of one model");
      }
      const auto equal = static_cast<double>(std::inner_product(
          a.bytes.begin(), a.bytes.end(), b.bytes.begin(), std::int64_t{0}, std::plus{}, std::equal_to{}));
      shares[result.overall.size()] = equal / static_cast<double>(a.bytes.size());
      all_equal += equal;
      all += static_cast<double>(a.bytes.size());
    }
    if (all == 0) {
      throw std::invalid_argument((first / folder).string() + " and " + (second / folder).string() +
                                  " share no parameter; compare two runs of one model");
    }
    const auto previous = result.overall.empty() ? std::nullopt : std::optional(result.overall.back());
    result.overall.push_back(all_equal / all);
    if (!result.first_suspect_step && rules::is_suspect_step(all_equal / all, previous))
      result.first_suspect_step = step;
  }
  result.parameters.assign(by_parameter.begin(), by_parameter.end());
  return result;
}

std::string table_of(const Similarities& similarities) {
  std::vector<std::string> header{"step"};
  for (const std::int64_t step : similarities.steps) header.push_back(std::to_string(step));
  std::string table = std::string(kByteOrderMark) + csv_line(header);
  const auto add = [&](const std::string& name, const std::vector<double>& shares) {
    std::vector<std::string> cells{as_text(name)};
    for (const double share : shares) cells.push_back(std::isnan(share) ? "" : python_float(share));
    table += csv_line(cells);
  };
  for (const auto& [name, shares] : similarities.parameters) add(name, shares);
  add("summary", similarities.overall);
  return table;
}

}  // namespace

std::map<int, Similarities> compare_gradients(const fs::path& first, const fs::path& second,
                                              const fs::path& out) {
  for (const fs::path& folder : {first, second}) {
    if (fs::is_directory(folder)) continue;
    throw std::invalid_argument("there is no folder '" + folder.string() +
                                "'; name a gradient monitor's `out`");
  }
  std::map<int, Similarities> ranks;
  for (const std::int64_t rank : shared_numbers(first, second, "rank")) {
    const std::string folder = "rank" + std::to_string(rank);
    Similarities similarities = compare_rank(first / folder, second / folder);
    if (similarities.steps.empty()) continue;
    write_own(prepare_folder(out / folder) / "similarities.csv", table_of(similarities));
    ranks.emplace(rank, std::move(similarities));
  }
  if (ranks.empty()) {
    throw std::invalid_argument("'" + first.string() + "' and '" + second.string() +
                                "' share no rankR/stepN folder of directions; record both at level L1 or L2");
  }
  return ranks;
}

}  // namespace freebench
