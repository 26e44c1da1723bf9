// The causes of one step, which become findings and notes when it ends.
#pragma once

#include <freebench/options.h>

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "rules/error_state.h"

namespace freebench::rules {

class PendingFindings {
 public:
  /// Gets each cause that matters, as a finding or a note.
  using Sink = std::function<void(const Cause&, const Verdict&)>;

  /// With `substitutes`, the program goes on with the twins' values.
  PendingFindings(const Options& options, bool substitutes, Sink sink)
      : options_(options), substitutes_(substitutes), sink_(std::move(sink)) {}

  std::shared_ptr<Cause> add(Cause cause);

  /// For a fault that was judged by itself. Unless the verdict says otherwise, it has reached the call's
  /// result.
  void add_verdict(const Label& label, const Operator& op, const Precision& precision,
                   const Verdict& verdict);

  /// The user's tolerance for the operator, if there is one.
  [[nodiscard]] std::optional<double> chosen_tolerance(const Kernel& kernel) const;

  /// A tensor with this state became `what`. Returns whether it holds NaNs or infinities that count there.
  bool reach(const ErrorState& state, Reach what);

  /// Whether a NaN or an infinity has been found in a gradient or a weight.
  [[nodiscard]] bool has_spoilt_training() const { return spoilt_training_; }
  /// Whether a NaN or an infinity has been reported; later steps inherit it through the weights.
  [[nodiscard]] bool has_reported_non_finite() const { return reported_non_finite_; }

  /// Hands every cause to the sink.
  void flush();

  NanOrigins origins;
  /// For the rest of the step, a NaN or an infinity that no call made may have come from another rank.
  bool has_received = false;
  /// The scan reports the NaNs and infinities that a call was given, and knows where they began.
  bool leaves_given = false;
  bool has_backward = false;  ///< in this step

 private:
  void enter(const Cause& cause);

  const Options& options_;
  bool substitutes_;
  Sink sink_;
  std::vector<std::shared_ptr<Cause>> causes_;

  KernelRef unscaled_at_;  // the one site for all float16 gradients that underflow
  std::size_t next_clearing_ = 0;
  bool spoilt_training_ = false;
  bool reported_non_finite_ = false;
};

}  // namespace freebench::rules
