#include "handlers/nan_catcher/scan_log.h"

#include "handlers/nan_catcher/batch.h"
#include "report/findings.h"
#include "rules/excuses.h"
#include "rules/thresholds.h"

namespace freebench::handlers {
namespace {

using rules::NanOrigin;
using rules::NanSource;

const Place kUnknownPlace;

std::string call_named(const Label& label) {
  return label.api() + " at " + shown_line(label.place->file, label.place->line);
}

}  // namespace

std::shared_ptr<NanOrigin> ScanLog::add(Event event) {
  if (events_.empty() && event.late.empty()) return take(event);
  events_.push_back(std::move(event));
  catch_up(/*waits=*/false);
  return nullptr;
}

void ScanLog::catch_up(bool waits) {
  const auto has_arrived = [](const auto& each) { return each.second.has_arrived(); };
  while (!events_.empty() && (waits || std::ranges::all_of(events_.front().late, has_arrived))) {
    Event event = std::move(events_.front());
    events_.pop_front();
    take(event);
  }
}

std::shared_ptr<NanOrigin> ScanLog::take(Event& event) {
  rules::ScannedCall& call = event.call;
  for (const auto& [index, slot] : event.late) call.tensors[index].values = slot.get();
  if (event.instead) return event.instead(call), nullptr;
  // A loss scaler brings the gradients near the limit on purpose.
  const bool may_grow = call.label.stage == Stage::kForward || !origins.has_scaler();
  for (const rules::ScannedTensor& each : call.tensors) {
    if (each.is_seed && each.values) origins.seed_became(each.values->above);
    if (!each.is_result || !each.values || !may_grow || each.precision->is_quantized()) continue;
    const double largest = rules::largest_of(*each.values, *each.precision);
    range_used_ = std::max(range_used_, largest / each.precision->largest);
    if (rules::is_large(largest, *each.precision)) growth_.add(call.label, *each.precision, largest);
  }
  return origins.add(call);
}

void ScanLog::note_stop(NanOrigin& origin) {
  const Verdict verdict = origins.verdict(origin);
  const bool is_alarm = (verdict.excuse.empty() || verdict.excuse == rules::kFromAnotherRank) &&
                        context_.acceptance.accepted_by(origin.label, verdict.kind).empty();
  if (!is_alarm || std::exchange(origin.has_stopped, true) || !stop_.empty()) return;
  stop_ = "stop_on_nan: in step " + std::to_string(origin.label.step) +
          (origin.source == NanSource::kUnscanned ? "" : ", " + call_named(origin.label)) + ". " +
          verdict.evidence + " It has reached the " + verdict.reached.back() + '.';
}

std::string ScanLog::reason_to_stop() {
  for (const std::shared_ptr<NanOrigin>& origin : origins.due()) {
    if (*origin->reached.begin() <= rules::Reach::kWeight) note_stop(*origin);
  }
  return std::exchange(stop_, {});
}

void ScanLog::enter(const NanOrigin& origin, Verdict verdict, bool is_checked) {
  work_.emplace_back([&context = context_, &has_received = has_received_, label = origin.label,
                      source = origin.source, batch = origin.batch, verdict = std::move(verdict),
                      is_checked]() mutable {
    ReportBuilder& report = context.report;
    const bool is_from_rank = verdict.excuse == rules::kFromAnotherRank;
    const bool is_inherited = is_from_rank || source == NanSource::kUnscanned || source == NanSource::kWeight;
    if (is_inherited ? report.has_non_finite(0, label.step) : is_checked && !verdict.excuse.empty()) return;
    if (source == NanSource::kUnscanned)
      label = {label.op, 0, label.stage, label.step, &kUnknownPlace, label.layer};
    const std::int64_t sites = report.site_changes();
    if (!report.has_non_finite(label.step, label.step, kScanLayer)) report.flag(label, {&verdict, 1});
    if (is_from_rank && report.site_changes() != sites && !has_received.exchange(true)) {
      report.warn("a NaN or an infinity came from another rank in step " + std::to_string(label.step) +
                  "; `freebench report` on the run's folder names that rank");
    }
    if (!batch || !verdict.excuse.empty() || source == NanSource::kUnscanned) return;
    const std::string path =
        context.reproducers.write_batch(label.step, batch->bytes(), [&] { return batch->file(label.step); });
    if (!path.empty()) report.add_batch(label.step, path);
  });
}

void ScanLog::announce(std::vector<rules::Growth::Forecast> forecasts) {
  if (forecasts.empty()) return;
  // The sites that follow one grow with it, and are only notes.
  const std::int64_t step = forecasts.front().label.step;
  const bool warns = step >= next_warning_;
  if (warns) next_warning_ = forecasts.front().arrival;
  work_.emplace_back([&report = context_.report, forecasts = std::move(forecasts), warns] {
    for (const auto& each : forecasts) report.flag(each.label, {&each.verdict, 1});
    const auto& [label, arrival, verdict] = forecasts.front();
    if (warns)
      report.warn("step " + std::to_string(label.step) + ": " + call_named(label) +
                  " is heading for an overflow. " + verdict.evidence);
  });
}

void ScanLog::end_step(std::int64_t step, bool is_checked) {
  then([this, step, is_checked] {
    origins.reach_skipped_losses();
    for (const std::shared_ptr<NanOrigin>& origin : origins.due()) {
      if (context_.options.stop_on_nan) note_stop(*origin);
      enter(*origin, origins.verdict(*origin), is_checked);
    }
    origins.end_step();
    announce(growth_.end_step(step));
    context_.report.add_scalar(step, kRangeUsed, std::exchange(range_used_, 0));
  });
}

}  // namespace freebench::handlers
