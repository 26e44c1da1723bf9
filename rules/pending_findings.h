// The causes of one step. They are judged when it ends, by what they reached.
#pragma once

#include <freebench/options.h>

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "rules/error_state.h"
#include "rules/shares.h"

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

  /// The error from which a tensor with this state, which must have a cause, matters.
  [[nodiscard]] double tolerance(const ErrorState& state) const;

  /// A tensor with this state became `what`. `scale` is the norm against which
  /// an error that is only gradient noise is judged, where that exceeds the tensor's own.
  void reach(const ErrorState& state, Reach what, double scale = 0);

  /// A backward pass has left these gradients. A cause counts if it leaves them all, taken as one vector,
  /// beyond the tolerance, or one of them far off.
  void reach_gradients(std::span<const std::shared_ptr<const ErrorState>> gradients);

  /// After that: the sites' shares of the gradient's `error`: the whole gradient's, or one parameter's.
  void add_shares(std::span<const SiteShare> sites, double error, const Precision& precision,
                  const std::string& parameter = {});
  /// Whether some cause of this step has reached something, and so will be a finding.
  [[nodiscard]] bool has_finding() const;

  /// Whether a NaN or an infinity has been reported; later steps inherit it through the weights.
  [[nodiscard]] bool has_reported_non_finite() const { return reported_non_finite_; }

  /// Hands every cause to the sink.
  void flush();

  NanOrigins origins;
  /// For the rest of the step, a NaN or an infinity that no call made may have come from another rank.
  bool has_received = false;
  /// The scan reports the NaNs and infinities that a call was given, and knows where they began.
  bool leaves_given = false;

 private:
  void enter(const Cause& cause);

  const Options& options_;
  bool substitutes_;
  Sink sink_;
  std::vector<std::shared_ptr<Cause>> causes_;

  KernelRef unscaled_at_;  // the one site for all float16 gradients that underflow
  std::size_t next_clearing_ = 0;
  bool reported_non_finite_ = false;
};

}  // namespace freebench::rules
