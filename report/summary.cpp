// The few lines that a run prints at its end.
#include <freebench/report.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <ranges>
#include <set>
#include <sstream>
#include <utility>

#include "common/label.h"
#include "common/text.h"
#include "report/accuracy_line.h"
#include "report/findings.h"

namespace freebench {
namespace {

constexpr std::size_t kFindingsShown = 3;
constexpr std::size_t kReasonsShown = 5;

std::string counted(std::int64_t count, const std::string& noun) {
  return std::to_string(count) + ' ' + noun + (count == 1 ? "" : "s");
}

/// Relative to the folder of installed packages or the working folder, if it lies within one.
std::string shown_path(const std::string& file) {
  constexpr std::string_view kPackages = "-packages/";
  if (const std::size_t at = file.rfind(kPackages); at != std::string::npos)
    return file.substr(at + kPackages.size());
  std::error_code error;
  const std::string relative =
      std::filesystem::path(file).lexically_relative(std::filesystem::current_path(error));
  return relative.empty() || relative.starts_with("..") ? file : relative;
}

/// The same fault on several ranks is shown once.
std::vector<std::vector<const Finding*>> by_line(const std::vector<Finding>& findings) {
  std::map<std::tuple<std::string, int, std::string, std::string>, std::size_t> index;
  std::vector<std::vector<const Finding*>> groups;
  for (const Finding& finding : findings) {
    const auto [entry, is_new] =
        index.try_emplace({finding.file, finding.line, operator_of(finding), finding.stage}, groups.size());
    if (is_new) groups.emplace_back();
    groups[entry->second].push_back(&finding);
  }
  return groups;
}

std::string title_of(const Finding& finding) {
  return shown_line(finding.file, finding.line) + ": " + finding.kind + " (" + finding.severity + ")" +
         ((finding.file.empty() && finding.layer == kScanLayer) || finding.layer == kTraceLayer
              ? ""
              : " in " + finding.api) +
         (finding.module.empty() ? "" : ", module " + finding.module) +
         (finding.modules.size() > 1 ? " and " + counted(std::ssize(finding.modules) - 1, "other") : "");
}

void write_path(std::ostream& out, const Finding& finding) {
  if (finding.reached.empty()) return;
  out << "     The error";
  for (const PathStep& step : finding.path) {
    if (step.file == finding.file && step.line == finding.line) continue;
    out << ' '
        << (step.role == "flipped" ? "flipped a choice"
            : step.role == "grew"  ? "was magnified"
                                   : step.role)
        << " at " << std::filesystem::path(step.file).filename().string() << ':' << step.line << " and";
  }
  const char* separator = " reached: ";
  for (const std::string& what : finding.reached)
    out << std::exchange(separator, ", ")
        << (what == "kept tensor" ? "a tensor that your program still holds" : what);
  if (finding.layer != kScanLayer)
    out << " ("
        << (std::isinf(finding.error) ? "not finite" : "up to " + relative_size(finding.error) + " off")
        << ')';
  out << ".\n";
}

void write_package(std::ostream& out, const Finding& finding) {
  if (finding.package.empty()) return;
  out << "     This line is in " << finding.package;
  if (const Frame* own = users_frame(finding.stack))
    out << ", which you call at " << shown_line(own->file, own->line);
  out << ".\n";
}

void write_findings(std::ostream& out, const std::vector<Finding>& findings, bool has_steps) {
  const auto groups = by_line(findings);
  std::size_t hidden = findings.size();
  for (std::size_t i = 0; i < std::min(groups.size(), kFindingsShown); ++i) {
    const Finding& first = *groups[i].front();
    hidden -= groups[i].size();
    out << "  " << i + 1 << ". " << title_of(first);
    if (groups[i].size() > 1) out << ", with " << groups[i].size() - 1 << " more at this line";
    if (first.rank > 0) out << ", rank " << first.rank;
    if (has_steps) out << ", from step " << first.step;
    out << "\n     " << first.evidence << '\n';
    write_path(out, first);
    write_package(out, first);
    out << "     " << (first.package.empty() ? "" : "The fix within the package: ") << first.advice << '\n';
    if (!first.workaround.empty()) out << "     " << first.workaround << '\n';
    if (!first.batch.empty())
      out << "     The step's batch and random state are saved beside the report, in " << first.batch << '\n';
  }
  if (hidden > 0) out << "  ... and " << hidden << " more in the report\n";
}

/// A rank stands out by a finding at a line where at least half of the ranks have none.
void write_ranks(std::ostream& out, const Report& report) {
  std::set<int> ranks;
  for (const ApiTotals& api : report.apis) ranks.insert(api.rank);
  const auto is_rank = [](const std::string& folder) { return folder.find("rank") != std::string::npos; };
  const std::size_t count =
      report.coverage.scanned > 0 ? std::ranges::count_if(report.merged, is_rank) : ranks.size();
  if (count < 2) return;
  out << "  merged " << count << " ranks\n";
  if (!report.findings.empty() && std::isinf(report.findings.front().error)) {
    out << "  rank " << report.findings.front().rank << " had a NaN or an infinity first, in step "
        << report.findings.front().step << '\n';
  }
  std::size_t shown = 0;
  for (const auto& group : by_line(report.findings)) {
    std::set<int> flagged;
    for (const Finding* finding : group) flagged.insert(finding->rank);
    if (2 * flagged.size() > count || ++shown > kFindingsShown) continue;
    const Finding& worst = *group.front();
    out << "  rank " << worst.rank << " stands out: " << worst.kind << " at "
        << shown_line(worst.file, worst.line) << ", which " << count - flagged.size()
        << " of the ranks do not have\n";
  }
}

void write_substitutions(std::ostream& out, const std::vector<ApiTotals>& apis) {
  std::int64_t fixed = 0;
  for (const ApiTotals& api : apis) fixed += api.fixed;
  if (fixed == 0) return;
  const ApiTotals& most = *std::ranges::max_element(apis, {}, &ApiTotals::moved);
  out << "  substituted the results of " << counted(fixed, "call") << "; those of " << most.api
      << " changed most, "
      << (std::isinf(most.moved) ? "from a NaN or an infinity" : "by " + relative_size(most.moved)) << '\n';
}

void write_reasons(std::ostream& out, const char* title, const std::map<std::string, std::int64_t>& counts,
                   std::size_t shown = kReasonsShown) {
  if (counts.empty()) return;
  std::vector<std::pair<std::string, std::int64_t>> reasons(counts.begin(), counts.end());
  std::ranges::sort(reasons, {}, [](const auto& reason) { return std::pair(-reason.second, reason.first); });
  out << "  " << title << ": ";
  std::int64_t rest = 0;
  for (std::size_t i = 0; i < reasons.size(); ++i) {
    if (i < shown) {
      out << (i > 0 ? ", " : "") << reasons[i].second << ' ' << reasons[i].first;
    } else {
      rest += reasons[i].second;
    }
  }
  if (rest > 0) out << ", " << rest << " for other reasons";
  out << '\n';
}

std::string size_of(std::int64_t bytes) {
  const double megabytes = static_cast<double>(bytes) / 1e6;
  return megabytes < 999.5 ? std::to_string(std::lround(megabytes)) + " MB" : brief(megabytes / 1e3) + " GB";
}

void write_memory(std::ostream& out, const MemoryUse& use) {
  constexpr std::int64_t kWorthSaying = 1'000'000;
  if (std::max({use.on_device, use.on_host, use.on_disk}) < kWorthSaying) return;
  const bool has_device = use.on_device > 0;
  out << "  memory: freebench took at most " << size_of(has_device ? use.on_device : use.on_host)
      << (has_device ? " on the device" : "") << ", within a limit of " << size_of(use.limit);
  if (has_device && use.on_host >= kWorthSaying) out << "; " << size_of(use.on_host) << " on the host";
  if (use.on_disk >= kWorthSaying) out << "; " << size_of(use.on_disk) << " more went to temporary files";
  out << '\n';
}

void write_verdict(std::ostream& out, const Report& report) {
  out << "freebench: ";
  if (!report.findings.empty()) {
    out << counted(std::ssize(report.findings), "finding");
  } else if (report.handler == "record") {
    out << (report.coverage.checked > 0                  ? "a record was made"
            : report.coverage.skipped.contains("finite") ? "no call held a NaN or an infinity"
                                                         : "nothing was recorded");
  } else {
    out << (report.coverage.checked + report.coverage.scanned > 0 ? "no findings" : "nothing was checked");
  }
  if (!report.notes.empty())
    out << " (and " << counted(std::ssize(report.notes), "note") << " in the report)";
  if (!report.complete) out << " so far: the run has not ended";
  out << '\n';
}

}  // namespace

std::string shown_line(const std::string& file, int line) {
  return file.empty() ? "at an unknown line" : shown_path(file) + ':' + std::to_string(line);
}

std::string announcement(const Report& report, std::set<std::pair<std::string, int>>& announced) {
  constexpr std::size_t kMostAnnounced = 10;  // but a NaN always is
  std::ostringstream out;
  std::size_t shown = 0;
  for (const Finding& each : report.findings) {
    if (!announced.emplace(each.file, each.line).second || ++shown > kFindingsShown) continue;
    if (announced.size() > kMostAnnounced && !std::isinf(each.error)) continue;
    out << "freebench: step " << each.step << (each.rank > 0 ? ", rank " + std::to_string(each.rank) : "")
        << ": " << title_of(each) << "\n  " << each.evidence << '\n';
  }
  return out.str();
}

std::string summary(const Report& report) {
  std::ostringstream out;
  const Coverage& coverage = report.coverage;
  if (const std::string line = accuracy_line(report); !line.empty()) out << "freebench: " << line << '\n';
  if (report.harm.steps > 0) out << "freebench: " << report.harm.reason << '\n';
  for (const std::string& remark : report.agreement.remarks) out << "  " << remark << '\n';
  if (report.agreement.verdict.empty()) write_verdict(out, report);
  write_findings(out, report.findings, /*has_steps=*/report.agreement.verdict.empty());
  write_ranks(out, report);

  if (!report.agreement.verdict.empty() && coverage.seen == 0) return out.str();  // of two traces
  out << (report.handler == "record" ? "  recorded " : "  checked ") << coverage.checked << " of "
      << counted(coverage.seen, "call");
  if (report.steps > 0) out << " in " << counted(report.steps, "step");

  if (coverage.twins_dropped > 0)
    out << "; dropped " << counted(coverage.twins_dropped, "twin") << " (wide copies) for lack of memory";
  if (coverage.scanned > 0) {
    const bool is_all = report.timeline.empty() && coverage.scanned == coverage.checked;
    out << (is_all ? ", for NaNs and infinities only"
                   : "; scanned " + std::to_string(coverage.scanned) + " for NaNs and infinities");
  }
  out << '\n';
  if (const Sampling& sampling = report.sampling; sampling.budget > 0) {
    out << "  budget: " << counted(sampling.full_steps, "step") << " in full and " << sampling.partial_steps
        << " at suspicious sites, for " << brief(100 * sampling.spent) << "% more time\n";
  }
  write_memory(out, report.memory);
  write_substitutions(out, report.apis);
  write_reasons(out, "skipped", coverage.skipped);
  write_reasons(out, "not seen", coverage.unseen);
  for (const std::string& gap : report.gaps | std::views::take(kFindingsShown))
    out << "  missing: " << gap << '\n';
  write_reasons(out, "failed", coverage.failed, 1);
  return out.str();
}

}  // namespace freebench
