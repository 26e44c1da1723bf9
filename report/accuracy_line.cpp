#include "report/accuracy_line.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "common/text.h"
#include "report/missed.h"
#include "rules/thresholds.h"

namespace freebench {
namespace {

auto gravity(const Accuracy& step) {
  return std::tuple(step.gradient_error, step.output_error, step.loss_error);
}

std::string source_of(const Accuracy& step) {
  if (step.from_branches > rules::kMajority)
    return percent(step.from_branches) +
           " of that error comes from ReLUs and maxima whose near-ties went the other way";
  const auto line_of = [](const ErrorShare& site) {
    return std::filesystem::path(site.file).filename().string() + ':' + std::to_string(site.line);
  };
  const auto from = [](double share, const std::string& where) {
    return percent(std::min(share, 1.0)) + " of that error comes from " + where;
  };
  const ErrorShare& top = step.shares.front();
  if (top.share > rules::kMajority)
    return from(top.share,
                top.module.empty() ? line_of(top) : "module " + top.module + " (" + line_of(top) + ')');
  std::map<std::string, double> groups;
  for (const ErrorShare& site : step.shares) {
    groups[line_of(site) + " in several modules"] += site.share;
    if (!site.module.empty()) groups["module " + site.module] += site.share;
  }
  const auto& [group, share] = *std::ranges::max_element(groups, {}, &decltype(groups)::value_type::second);
  return share > rules::kMajority ? from(share, group) : "that error is spread over the model";
}

/// The worst step that has `part`, which its text then names unless the line speaks of that step already.
void add_part(std::string& line, const Report& report, const Accuracy*& spoken_of, const auto& has_part,
              const auto& text_of) {
  const Accuracy& step = *std::ranges::max_element(
      report.accuracy, {}, [&](const Accuracy& each) { return std::pair(has_part(each), gravity(each)); });
  if (!has_part(step)) return;
  line += (&step == spoken_of ? "; " : "; in step " + std::to_string(step.step) + ", ") + text_of(step);
  spoken_of = &step;
}

std::string agreement_line(const Agreement& agreement) {
  const auto& [verdict, distance, wide_distance, remarks] = agreement;
  const auto size = [](double share) {
    return std::isinf(share) ? "infinitely far" : share < 1e-4 ? brief(share) : percent(share);
  };
  if (verdict == "unknown") return "it cannot be told whether the two compute the same";
  if (verdict == "identical") return "identical: the results have the same bits";
  if (verdict == "isolated" && distance == 0)
    return "isolated: the result has the same bits whatever `others` holds";
  if (verdict == "leaks" && std::isinf(distance))
    return "leaks: a NaN or an infinity in `others` reaches the result";
  const bool is_of_others = verdict == "isolated" || verdict == "leaks";
  return verdict +
         (is_of_others ? ": with other values in `others`, the results are " : ": the results are ") +
         size(distance) + " apart as you run them, and " +
         (wide_distance == 0 ? "equal" : size(wide_distance) + " apart") + " in float64";
}

}  // namespace

std::string accuracy_line(const Report& report) {
  if (!report.agreement.verdict.empty()) return agreement_line(report.agreement);
  if (report.accuracy.empty()) return {};
  const Accuracy& worst = *std::ranges::max_element(report.accuracy, {}, gravity);
  const double error =
      worst.gradient_error.value_or(worst.output_error.value_or(worst.loss_error.value_or(0)));
  std::string line = worst.gradient_error ? "gradients are "
                     : worst.output_error ? "the output is "
                                          : "the loss is ";
  const std::vector<std::string> not_followed = not_followed_in(report);
  const bool is_bound = !not_followed.empty() && std::isfinite(error);
  line += std::isfinite(error) ? (is_bound ? "at least " : "") + relative_size(error) +
                                     " off, compared with " + worst.wide_dtype
                               : "not finite";
  if (report.accuracy.size() > 1) {
    line += (std::isfinite(error) ? ", in step " : " in step ") + std::to_string(worst.step) +
            (worst.rank > 0 ? " on rank " + std::to_string(worst.rank) : "") + ", the worst of " +
            std::to_string(report.accuracy.size());
  }
  if (std::isfinite(error)) {
    const Accuracy* spoken_of = &worst;
    add_part(line, report, spoken_of, [](const Accuracy& each) { return !each.shares.empty(); }, source_of);
    add_part(
        line, report, spoken_of,
        [](const Accuracy& each) { return each.floor && std::isfinite(*each.floor); },
        [](const Accuracy& each) {
          return "the floor, from rounding the inputs alone, is " + relative_size(each.floor.value_or(0));
        });
  }
  for (std::size_t i = 0; is_bound && i < not_followed.size(); ++i)
    line += (i == 0 ? "; it may be more, since the wide run could not follow " : ", ") + not_followed[i];
  return line;
}

}  // namespace freebench
