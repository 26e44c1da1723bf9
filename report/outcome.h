// What became of the kernels of one call. The call counts by the gravest.
#pragma once

#include <optional>

#include "report/report_builder.h"

namespace freebench {

class Outcome final : public SkipCounter {
 public:
  void skipped(Skip reason) override {
    const auto is_routine = [](Skip each) { return each <= Skip::kNotFloating; };
    if (!skip_ || (is_routine(*skip_) && !is_routine(reason))) skip_ = reason;
    is_incomplete_ = is_incomplete_ || !is_routine(reason);
  }
  void skipped(std::optional<Skip> reason) {
    if (reason) skipped(*reason);
  }
  void failed(const std::string& /*op*/, std::string_view what) override { failure_ = what; }
  void checked(const Measurement& kernel) {
    if (measured_) return measured_->include(kernel);
    measured_ = kernel;
  }
  [[nodiscard]] bool has_failed() const { return failure_.has_value(); }
  [[nodiscard]] bool is_clear() const { return !skip_ && !failure_; }
  [[nodiscard]] bool has_skip() const { return skip_.has_value(); }

  /// `otherwise` is for a call of which nothing was heard.
  void count(ReportBuilder& report, const Label& label, const std::string& op,
             std::optional<Skip> otherwise) const {
    if (label.op != nullptr && skip_ != Skip::kWithinVjp) report.called(label);
    if (failure_) return report.failed(op, *failure_);
    if (measured_ && !is_incomplete_) return report.checked(label, *measured_);
    if (const std::optional<Skip> reason = skip_ ? skip_ : otherwise) report.skipped(*reason);
  }

 private:
  std::optional<Measurement> measured_;
  std::optional<Skip> skip_;
  bool is_incomplete_ = false;  // a kernel that computes was skipped
  std::optional<std::string> failure_;
};

}  // namespace freebench
