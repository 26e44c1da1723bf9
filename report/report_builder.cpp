#include "report/report_builder.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "report/findings.h"
#include "rules/excuses.h"
#include "rules/thresholds.h"

namespace freebench {

void ReportBuilder::called(const Label& label) {
  const std::scoped_lock lock(mutex_);
  statistics_.called(label);
}

void ReportBuilder::checked(Label label, const Measurement& measured) {
  if (label.place == nullptr) label.place = callbacks_.locate();
  const std::scoped_lock lock(mutex_);
  ++checked_;
  statistics_.checked(label, measured);
  if (measured.overflow < rules::kMaskShare) keep_scalar(label.step, kRangeUsed, measured.overflow);
  if (measured.is_suspect()) suspects_[label.op].insert(label.place);
}

void ReportBuilder::keep_scalar(std::int64_t step, std::string_view name, double value) {
  double& kept = scalars_[{step, name}];
  kept = std::max(kept, value);
}

void ReportBuilder::add_scalar(std::int64_t step, std::string_view name, double value) {
  const std::scoped_lock lock(mutex_);
  keep_scalar(step, name, value);
}

ReportBuilder::Scalars ReportBuilder::take_scalars() {
  const std::scoped_lock lock(mutex_);
  Scalars taken;
  for (const auto& [key, value] : std::exchange(scalars_, {})) {
    // The page and the docs speak of headroom: the factor by which the largest value can still grow.
    if (key.second != kRangeUsed)
      taken[key.first].emplace(key.second, value);
    else if (value > 0)
      taken[key.first].emplace("freebench/headroom", 1 / value);
  }
  return taken;
}

bool ReportBuilder::has_non_finite(std::int64_t first, std::int64_t last, std::string_view layer) const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(sites_ | std::views::values, [&](const Entry& each) {
    const Finding& finding = each.finding;
    return std::isinf(finding.error) && finding.severity != "note" && finding.layer != layer &&
           finding.step <= last && each.last_step >= first;
  });
}

void ReportBuilder::add_batch(std::int64_t step, const std::string& path) {
  const std::scoped_lock lock(mutex_);
  for (Entry& each : sites_ | std::views::values) {
    if (!std::isinf(each.finding.error) || each.finding.step != step || !each.finding.batch.empty()) continue;
    each.finding.batch = path;
    each.has_changed = true;
  }
}

void ReportBuilder::failed(const std::string& op, std::string_view what) {
  // Messages may hold sizes or addresses, so both their length and their number are bounded.
  constexpr std::size_t kLongest = 200;
  constexpr std::size_t kMostReasons = 100;
  std::string reason = op + ": " + std::string(what.substr(0, std::min(what.find('\n'), kLongest)));
  bool is_first = false;
  {
    const std::scoped_lock lock(mutex_);
    is_first = failed_.empty();
    if (failed_.size() >= kMostReasons && !failed_.contains(reason)) reason = "other";
    ++failed_[reason];
  }
  if (is_first) {
    warn("could not check a call (" + reason +
         "). The program goes on; coverage counts this and any later failure");
  }
}

void ReportBuilder::learnt(const LearntLimit& limit) {
  const std::scoped_lock lock(mutex_);
  limits_[{limit.api, limit.stage, limit.dtype}] = limit;
}

void ReportBuilder::add(const Accuracy& step) {
  const std::scoped_lock lock(mutex_);
  accuracy_.push_back(step);
  for (const auto& [name, error] : {std::pair{"freebench/loss_error", step.loss_error},
                                    {"freebench/gradient_error", step.gradient_error},
                                    {"freebench/output_error", step.output_error},
                                    {"freebench/parameter_error", step.parameter_error},
                                    {"freebench/gradient_bias", step.bias},
                                    {"freebench/lost_update", step.lost_update}}) {
    if (error) keep_scalar(step.step, name, *error);
  }
}

void ReportBuilder::conclude(Agreement agreement) {
  const std::scoped_lock lock(mutex_);
  agreement_ = std::move(agreement);
}

void ReportBuilder::forecast(std::int64_t step, Harm harm) {
  const std::scoped_lock lock(mutex_);
  if (harm.verdict != "unknown") keep_scalar(step, "freebench/harmful", harm.verdict == "harmful" ? 1 : 0);
  if (harm.verdict != harm_.verdict) {
    for (Entry& each : sites_ | std::views::values) each.has_changed = true;
    ++finding_changes_;
  }
  harm_ = std::move(harm);
}

Finding ReportBuilder::finding_of(const Entry& entry, int rank) const {
  Finding finding = entry.finding;
  finding.rank = rank;
  // The forecast knows nothing of a fault that the wide run shares, or of one that the whole gradient hides.
  const bool is_forecast = finding.severity != "note" && !entry.is_minor && !finding.wide_run_shares_it &&
                           std::ranges::count(finding.reached, "gradient") > 0 &&
                           finding.error <= rules::kMuchWorse * std::hypot(harm_.noise, harm_.bias);
  if (is_forecast && harm_.verdict == "harmful") finding.severity = "high";
  if (is_forecast && harm_.verdict == "harmless" && finding.severity == "high") finding.severity = "medium";
  return finding;
}

bool ReportBuilder::has_accuracy() const {
  const std::scoped_lock lock(mutex_);
  return !accuracy_.empty();
}

void ReportBuilder::unseen(const std::string& what, std::int64_t count) {
  const std::scoped_lock lock(mutex_);
  if (count > 0) unseen_[what] += count;
}

ReportBuilder::Entry* ReportBuilder::find(const Label& label) {
  for (const bool is_note : {false, true}) {
    const auto found = sites_.find({label.op, label.stage, label.place, label.layer, is_note});
    if (found != sites_.end()) return &found->second;
  }
  return nullptr;
}

bool ReportBuilder::recur(const Label& label) {
  const std::scoped_lock lock(mutex_);
  Entry* entry = find(label);
  if (entry == nullptr) return false;
  ++entry->finding.count;
  entry->has_changed = true;
  if (entry->finding.severity != "note") statistics_.flagged(label, entry->dtype);
  return true;
}

static std::string advice_on(const Verdict& verdict, const Label& label) {
  return verdict.advice.empty() ? advice_for(verdict.kind, *label.op, verdict.dtype, label.stage)
                                : verdict.advice;
}

static std::string as_advice(const std::string& excuse, bool is_accepted) {
  return (is_accepted ? "Accepted: " : "Not a fault: ") + excuse + '.';
}

void ReportBuilder::join_scan(Label& label, bool is_excused) const {
  for (auto other = sites_.lower_bound({label.op, label.stage, label.place, {}, false});
       other != sites_.end(); ++other) {
    const auto& [op, stage, place, layer, is_note] = other->first;
    if (std::tie(op, stage, place) != std::tie(label.op, label.stage, label.place)) break;
    if (is_note == is_excused && (layer == kScanLayer || label.layer == kScanLayer)) label.layer = layer;
  }
}

void ReportBuilder::flag(Label label, std::span<const Verdict> verdicts, const Label* replaces) {
  for (const Verdict& each : verdicts) {
    if (!label.alias.empty()) callbacks_.flagged(label, each);
  }
  const Verdict& verdict = *std::ranges::max_element(verdicts, {}, &Verdict::error);
  if (label.place == nullptr) label.place = callbacks_.locate();
  const std::string accepted_by = callbacks_.accepted_by(label, verdict.kind);
  const std::string package = callbacks_.package_of(*label.place);
  std::string excuse = accepted_by.empty() ? verdict.excuse : accepted_by;
  if (is_partial_ && !verdict.path.empty() && label.layer != kScanLayer) {
    if (recur(label)) return;
    if (excuse.empty()) excuse = rules::kNotFollowed;
  }
  const std::string reproducer =
      excuse.empty() && verdict.record ? callbacks_.reproduce(label, verdict) : verdict.script;
  const std::scoped_lock lock(mutex_);
  join_scan(label, !excuse.empty());
  if (excuse.empty() && label.layer != kScanLayer) statistics_.flagged(label, verdict.dtype);
  suspects_[label.op].insert(label.place);
  const auto replaced = replaces == nullptr ? decltype(sites_)::node_type()
                                            : sites_.extract({replaces->op, replaces->stage, replaces->place,
                                                              replaces->layer, !excuse.empty()});
  const auto [entry, is_new] =
      sites_.try_emplace({label.op, label.stage, label.place, label.layer, !excuse.empty()});
  Finding& finding = entry->second.finding;
  if (is_new) {
    entry->second.order = ++site_changes_;
    if (excuse.empty()) ++finding_changes_;
    finding.stage = name_of(label.stage);
    finding.module = label.place->module;
    finding.file = label.place->file;
    finding.line = label.place->line;
    finding.step = label.step;
    finding.layer = label.layer;
  }
  if (!reproducer.empty()) finding.reproducer = reproducer;
  ++finding.count;
  entry->second.last_step = label.step;
  entry->second.has_changed = true;
  if (replaced) {
    finding.count += replaced.mapped().finding.count;
    finding.step = std::min(finding.step, replaced.mapped().finding.step);
  }
  if (!is_new &&
      std::pair(!verdict.is_minor, verdict.error) <= std::pair(!entry->second.is_minor, finding.error))
    return;
  entry->second.is_minor = verdict.is_minor;
  finding.kind = name_of(verdict.kind);
  finding.severity = excuse.empty() ? severity_of(verdict.error, verdict.is_minor) : "note";
  finding.api = label.api();
  finding.error = verdict.error;
  finding.limit = verdict.limit;
  finding.dtype = entry->second.dtype = verdict.dtype;
  finding.shape = verdict.shape;
  finding.input = verdict.input;
  finding.evidence = verdict.evidence;
  finding.advice = excuse.empty() ? advice_on(verdict, label) : as_advice(excuse, !accepted_by.empty());
  finding.package = package;
  if (excuse.empty()) finding.workaround = workaround_for(verdict, package);
  if (!verdict.gain.empty()) entry->second.gain = verdict.gain;
  if (excuse.empty() && !entry->second.gain.empty()) finding.advice += ' ' + entry->second.gain;
  if (const auto* stack = label.stack != nullptr ? label.stack : label.place->stack) finding.stack = *stack;
  finding.path = verdict.path;
  finding.reached = verdict.reached;
  finding.wide_run_shares_it = verdict.is_shared;
}

void ReportBuilder::warn(const std::string& message) {
  {
    const std::scoped_lock lock(mutex_);
    if (std::ranges::find(warnings_, message) != warnings_.end()) return;
    warnings_.push_back(message);
  }
  callbacks_.warn(message);
}

void ReportBuilder::renumber(std::int64_t step) {
  const std::scoped_lock lock(mutex_);
  for (auto& [site, entry] : sites_) entry.finding.step = step;
  for (Accuracy& each : accuracy_) each.step = step;
}

Suspects ReportBuilder::suspects() const {
  const std::scoped_lock lock(mutex_);
  return suspects_;
}

void ReportBuilder::add_findings(Report& report, bool only_changed) const {
  std::set<FindingKey> changed;
  for (const Entry& each : sites_ | std::views::values) {
    if (only_changed && each.has_changed) changed.insert(key_of(each.finding));
  }
  if (only_changed && changed.empty()) return;
  std::map<std::int64_t, const Entry*> in_order;
  for (const Entry& each : sites_ | std::views::values) {
    if (!only_changed || changed.contains(key_of(each.finding))) in_order.emplace(each.order, &each);
  }
  for (const Entry* each : in_order | std::views::values)
    (each->finding.severity == "note" ? report.notes : report.findings)
        .push_back(finding_of(*each, report.rank));
  for (std::vector<Finding>* findings : {&report.findings, &report.notes}) {
    sort_worst_first(*findings);
    join_by_cause(*findings);
  }
}

Report ReportBuilder::build(int rank) const {
  const std::scoped_lock lock(mutex_);
  Report report;
  report.rank = rank;

  report.warnings = warnings_;
  report.agreement = agreement_;
  report.harm = harm_;
  for (const auto& [key, limit] : limits_) report.limits.push_back(limit);

  add_findings(report, /*only_changed=*/false);
  for (const Accuracy& each : accuracy_) report.accuracy.emplace_back(each).rank = rank;
  statistics_.write(report);
  report.coverage = coverage();
  return report;
}

Report ReportBuilder::progress(int rank) {
  const std::scoped_lock lock(mutex_);
  Report report{.rank = rank, .coverage = coverage(), .warnings = warnings_, .harm = harm_};
  while (accuracy_given_ < accuracy_.size())
    report.accuracy.emplace_back(accuracy_[accuracy_given_++]).rank = rank;
  add_findings(report, /*only_changed=*/true);
  for (Entry& each : sites_ | std::views::values) each.has_changed = false;
  return report;
}

Coverage ReportBuilder::coverage() const {
  Coverage coverage{.checked = checked_, .scanned = scanned_};
  coverage.seen = coverage.checked;
  coverage.failed = failed_;
  coverage.unseen = unseen_;
  coverage.twins_dropped = twins_dropped_;
  for (const auto& [reason, count] : failed_) coverage.seen += count;
  for (std::size_t reason = 0; reason < skipped_.size(); ++reason) {
    const std::int64_t count = skipped_.at(reason).load();
    if (count > 0) coverage.skipped.emplace(kSkipNames.at(reason), count);
    coverage.seen += count;
  }
  return coverage;
}

}  // namespace freebench
