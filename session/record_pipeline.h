// Handler "record": nothing runs twice. Describe the inputs, make the real call, describe the results.
#pragma once

#include "handlers/record/recorder.h"
#include "session/pipeline.h"

namespace freebench {

class RecordPipeline final : public Pipeline {
 public:
  using Pipeline::Pipeline;

  intercept::Interest interest_in(const Operator& op) override {
    if (needs_step() && collectives_.need(op)) return intercept::Interest::kCall;
    const std::optional<Skip> skip = needs_step() ? recorder.ignores(op) : context_->scheduler.skip();
    if (skip) context_->report.skipped(*skip);
    return skip ? intercept::Interest::kNone : intercept::Interest::kCall;
  }
  [[nodiscard]] bool checks_opaque_code() const override { return false; }

  record::Recorder recorder{*context_};

 private:
  void check(intercept::Call& call) override {
    const Operator& op = call.op();
    collectives_.before_use(call);
    if (op.skip == Skip::kCollective) {
      collectives_.proceed(call);
      if (!op.is(Family::kTransfers)) context_->report.skipped(Skip::kCollective);
      return;
    }
    record::Recorder::Open open;
    Outcome outcome;
    attempt(outcome, *op.name, [&] { outcome.skipped(recorder.begin_call(call, open)); });
    call.proceed();
    attempt(outcome, *op.name, [&] {
      outcome.is_clear() ? recorder.end_call(call, std::move(open)) : recorder.on_skipped(call);
    });
    outcome.count(context_->report, {}, *op.name, std::nullopt);
  }

  intercept::Collectives::OnArrival on_transfer(const intercept::Transfer& transfer) override {
    return recorder.on_transfer(transfer);
  }
  void finish_step() override { recorder.end_step(); }
};

}  // namespace freebench
