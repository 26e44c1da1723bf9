#include "session/scanning_listener.h"

#include "intercept/capture.h"
#include "intercept/subclasses.h"

namespace freebench {
namespace {

/// From interest_in to on_call, which follows it at once.
thread_local struct {
  intercept::Interest of_pipeline;
  bool is_scanned;
} last_interest;

}  // namespace

intercept::Interest ScanningListener::interest_in(const Operator& op) {
  using intercept::Interest;
  const StepScheduler& scheduler = context_->scheduler;
  const Interest own = scheduler.scans() ? handlers::NanCatcher::interest_in(op) : Interest::kNone;
  Interest other = Interest::kNone;
  if (scheduler.scans()) context_->leaves.note(op);
  if (scheduler.only_scans()) {
    if (own != Interest::kCall) context_->report.skipped(op.skip.value_or(Skip::kView));
  } else if (op.is(Family::kOpaque) && !pipeline_->checks_opaque_code()) {
    context_->report.skipped(scheduler.skip());
  } else {
    other = pipeline_->interest_in(op);
  }
  last_interest = {other, own == Interest::kCall};
  return std::max(own, other);
}

void ScanningListener::check(intercept::Call& call, intercept::Interest interest) {
  interest == intercept::Interest::kCall ? pipeline_->on_call(call) : call.proceed();
}

void ScanningListener::on_call(intercept::Call& call) {
  const auto [interest, is_scanned] = last_interest;
  ReportBuilder& report = context_->report;
  const bool counts = context_->scheduler.only_scans();
  if (!is_scanned) return check(call, interest);
  if (intercept::is_captured(call)) {
    if (counts) report.skipped(Skip::kCaptured);
    return check(call, interest);
  }
  Outcome outcome;
  if (interest == intercept::Interest::kCall && call.has_subclass()) {
    catcher_.lose_track();  // the calls within it go to the pipeline
    return check(call, interest);
  }
  if (interest != intercept::Interest::kCall && call.op().skip != Skip::kCollective &&
      intercept::Subclasses::pass_on(call, *this, *context_->host,
                                     counts ? static_cast<SkipCounter&>(report) : outcome))
    return;
  catcher_.scan(call, [&] { check(call, interest); }, outcome);
  if (outcome.is_clear()) {
    report.scanned();
    if (counts) report.recorded();
  } else if (counts || outcome.has_failed()) {
    outcome.count(report, {}, *call.op().name, std::nullopt);
  }
  interrupt::throw_kept();
}

void ScanningListener::backward_begins(const at::Tensor& loss) {
  const bool has_scanned = context_->scheduler.scans();
  pipeline_->backward_begins(loss);
  if (has_scanned != context_->scheduler.scans()) return catcher_.lose_track();
  if (context_->scheduler.scans() && !intercept::is_capturing())
    attempt(context_->report, "the loss", [&] { catcher_.backward_begins(loss); });
}

intercept::OpaqueMode ScanningListener::opaque_mode() {
  if (!context_->scheduler.scans() || pipeline_->checks_opaque_code()) return pipeline_->opaque_mode();
  return intercept::OpaqueMode::kScanned;
}

void ScanningListener::forget_values(std::span<const at::Tensor> tensors) {
  pipeline_->forget_values(tensors);
  attempt(context_->report, "a compiled region", [&] { catcher_.forget(tensors); });
}

void ScanningListener::end_step(bool waits) {
  if (!context_->scheduler.scans()) catcher_.lose_track();
  if (!intercept::is_capturing()) catcher_.end_step(context_->scheduler.depth() == Depth::kFull, waits);
}

}  // namespace freebench
