#include "session/pipeline.h"

#include "compare/device/fused_sums.h"
#include "intercept/capture.h"
#include "intercept/subclasses.h"

namespace freebench {

Pipeline::Pipeline(std::shared_ptr<SessionContext> context)
    : context_(std::move(context)),
      collectives_(context_->report, std::bind_front(&Pipeline::on_transfer, this)) {}

void Pipeline::on_call(intercept::Call& call) {
  if (intercept::is_captured(call)) {
    context_->report.skipped(Skip::kCaptured);
    return call.proceed();
  }
  if (passes_on(call)) return;
  try {
    check(call);
  } catch (...) {
    context_->report.skipped(Skip::kRaised);
    throw;
  }
  interrupt::throw_kept();
}

bool Pipeline::passes_on(intercept::Call& call) {
  return call.op().skip != Skip::kCollective &&
         intercept::Subclasses::pass_on(call, *this, *context_->host, context_->report);
}

intercept::OpaqueMode Pipeline::if_checked(intercept::OpaqueMode mode) {
  const bool is_checked = checks_opaque_code();
  if (is_checked && !intercept::is_capturing()) return mode;
  context_->report.skipped(is_checked ? Skip::kCaptured : context_->scheduler.skip());
  return intercept::OpaqueMode::kNothing;
}

void Pipeline::backward_begins(const at::Tensor& loss) {
  attempt(context_->report, "the loss", [&] { context_->scheduler.backward_begins(loss); });
}

void Pipeline::begin_step(std::int64_t step, bool is_selected, bool is_on_rank) {
  context_->scheduler.begin_step(is_selected, is_on_rank);
  context_->locator.begin_step(step);
  context_->leaves.begin_step();
}

void Pipeline::end_step() {
  if (!needs_step() || intercept::is_capturing()) return;
  const intercept::InternalOpsGuard internal;
  collectives_.end_step();
  finish_step();
  for (const std::string& failure : compare::fused_kernel_failures())
    context_->report.warn("the fused measuring kernel is not used, since " + failure +
                          ". Checking is slower, and as exact");
}

void Pipeline::flush() {
  const intercept::InternalOpsGuard internal;
  collectives_.poll();
}

}  // namespace freebench
