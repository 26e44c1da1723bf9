// The causes of one step. They are judged when it ends, by what they reached.
#pragma once

#include <freebench/options.h>

#include <memory>
#include <optional>
#include <vector>

#include "report/ledger.h"
#include "shadow/trace.h"

namespace freebench::shadow {

class Tape {
 public:
  Tape(const Options& options, Ledger& ledger);

  std::shared_ptr<Cause> add(Cause cause);

  /// For a fault that was judged without twins, and that needs to reach nothing.
  void add_verdict(const Label& label, const intercept::Operator& op, const compare::Precision& precision,
                   const Verdict& verdict);

  /// For the rest of the step, a NaN or an infinity that no call made may have come from another rank.
  void received_gradients() { has_received_ = true; }

  /// The user's tolerance for the operator, if there is one.
  [[nodiscard]] std::optional<double> chosen_tolerance(const Kernel& kernel) const;

  /// The error from which a tensor with this trace, which must have a cause, matters.
  [[nodiscard]] double tolerance(const Trace& trace) const;

  /// A tensor with this trace became `what`: "loss", "gradient", and so on. `scale` is the norm against which
  /// an error that is only gradient noise is judged, where that exceeds the tensor's own.
  void reach(const Trace& trace, const char* what, double scale = 0) const;

  /// A loss scaler has found an overflow and will skip this step: what overflowed in backward was meant to.
  void scaler_skips();
  void scaler_updated() { scaler_skips_ = false; }

  /// Whether a NaN or an infinity has been reported; later steps inherit it through the weights.
  [[nodiscard]] bool has_reported_non_finite() const { return reported_non_finite_; }

  /// Enters every cause in the ledger, as a finding or a note.
  void settle();

 private:
  /// The site under which a cause that grew somewhere was entered.
  struct Entered {
    Label label;
    double error;
    bool is_explained;
  };

  void enter(const Cause& cause);
  void enter_once(const Cause& cause, const Verdict& verdict);

  const Options& options_;
  Ledger& ledger_;
  std::vector<std::shared_ptr<Cause>> causes_;
  // By where it grew, and whether it is a note.
  std::map<std::tuple<const std::string*, Stage, const Place*, bool>, Entered> entered_;
  std::size_t next_clearing_ = 0;
  bool scaler_skips_ = false;
  bool has_received_ = false;
  bool reported_non_finite_ = false;
};

}  // namespace freebench::shadow
