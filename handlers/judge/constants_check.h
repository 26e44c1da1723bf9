// Finds the constants that a program takes from a 16-bit dtype's limits, and what they do to its results. See
// Note [Constants from a dtype].
#pragma once

#include "handlers/judge/inquiry.h"
#include "rules/pending_findings.h"

namespace freebench::handlers {

/// Use it within Shadow::exclusively.
class ConstantsCheck {
 public:
  ConstantsCheck(Context& context, rules::PendingFindings& pending) : context_(context), pending_(pending) {}

  /// Before the real call. Null unless it has such constants, and they change its result more than at any
  /// time before.
  std::shared_ptr<const perturb::WideConstants> suspects_in(const perturb::CheckedCall& checked,
                                                            const perturb::TwinRun& run);
  /// For a handler that substitutes, before the real call: its first result with a wide program's constants.
  /// Undefined if those are the same.
  at::Tensor wide_result_of(const perturb::CheckedCall& checked, const perturb::TwinRun& run);
  /// For the sinks that depend on those.
  void judge(Inquiry& inquiry, std::span<Sink> sinks);
  /// Returns whether a wide program's constants would have changed what some step produced.
  bool end_step();

 private:
  struct Suspect {
    rules::KernelRef kernel;
    std::shared_ptr<const perturb::WideConstants> constants;
    double effect = 0;  // on its own result
    rules::Sites sites;
  };
  using Line = std::pair<std::string, int>;

  bool comes_from_dtype(const Place& place, bool is_large);

  Context& context_;
  rules::PendingFindings& pending_;
  std::map<Line, std::vector<std::string>> limits_;
  std::map<Line, double> examined_;
  std::map<Line, Suspect> suspects_;  // of this step
  bool has_found_ = false;
};

}  // namespace freebench::handlers
