#include "report/accuracy_line.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "common/text.h"
#include "report/missed.h"
#include "rules/shares.h"

namespace freebench {
namespace {

auto gravity(const Accuracy& step) {
  return std::tuple(step.gradient_error, step.output_error, step.loss_error);
}

std::string source_of(const Accuracy& step) {
  const ErrorShare& top = step.shares.front();
  if (step.from_branches >= top.share)
    return percent(std::min(step.from_branches, 1.0)) +
           " of that comes from ReLUs and maxima that fell the other way";
  if (top.share > rules::kMajority && !rules::is_most(top.share, step.shares))
    return "that comes from many roundings which partly undo each other";
  const std::string line =
      std::filesystem::path(top.file).filename().string() + ':' + std::to_string(top.line);
  return percent(std::min(top.share, 1.0)) + " of that comes from " +
         (top.module.empty() ? line : top.module + " (" + line + ')');
}

std::string agreement_line(const Agreement& agreement) {
  const auto& [verdict, distance, wide_distance, remarks] = agreement;
  const auto size = [](double share) {
    return std::isinf(share) ? "infinitely far" : share < 1e-4 ? brief(share) : percent(share);
  };
  if (verdict == "identical") return "identical: the results have the same bits";
  if (verdict == "isolated" && distance == 0)
    return "isolated: other values leave the result's bits as they are";
  if (verdict == "leaks" && std::isinf(distance)) return "leaks: the result is finite only if the others are";
  const bool is_of_others = verdict == "isolated" || verdict == "leaks";
  return verdict + (is_of_others ? ": with other values the result is " : ": the results are ") +
         size(distance) + " apart, and " + (wide_distance == 0 ? "the same" : size(wide_distance)) +
         " in the wide run";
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
  line += std::isfinite(error)
              ? (is_bound ? "at least " : "") + percent(error) + " from " + worst.wide_dtype + "'s"
              : "not finite";
  if (report.accuracy.size() > 1) {
    line += " in step " + std::to_string(worst.step) +
            (worst.rank > 0 ? " on rank " + std::to_string(worst.rank) : "") + ", the worst of " +
            std::to_string(report.accuracy.size());
  }
  const Accuracy& explained = *std::ranges::max_element(report.accuracy, {}, [](const Accuracy& each) {
    return std::pair(!each.shares.empty(), gravity(each));
  });
  if (!explained.shares.empty() && std::isfinite(error))
    line += (&explained == &worst ? "; " : "; in step " + std::to_string(explained.step) + ", ") +
            source_of(explained);
  for (std::size_t i = 0; is_bound && i < not_followed.size(); ++i)
    line += (i == 0 ? "; the wide run could not follow " : ", ") + not_followed[i];
  return line;
}

}  // namespace freebench
