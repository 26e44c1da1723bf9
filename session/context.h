// What every way of checking shares within one session.
#pragma once

#include <freebench/host.h>
#include <freebench/options.h>

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "intercept/operator.h"
#include "report/ledger.h"
#include "report/reproducers.h"
#include "session/filter.h"
#include "session/locator.h"

namespace freebench {

class Context {
 public:
  Context(Options chosen, std::shared_ptr<Host> front, Place fallback);

  /// Names the call in progress, and counts it.
  Label label(const intercept::Operator& op);

  /// Whether the filters by operator and module let the call through. May fill in its place.
  bool selects(Label& label);

  [[nodiscard]] bool checks(Stage stage) const { return stage == Stage::kForward ? forward_ : backward_; }

  /// Whether the filters by step and rank let this step through.
  [[nodiscard]] bool step_is_selected() const { return step_is_selected_; }
  [[nodiscard]] std::int64_t step() const { return step_; }
  void begin_step(std::int64_t step, int rank);

  const Options options;
  const std::shared_ptr<Host> host;
  std::set<std::string> layer_names;  ///< what the labels' `layer` points to
  Locator locator;
  Ledger ledger;
  Filter filter;
  Reproducers reproducers;

 private:
  Stage current_stage();
  std::string reproduce(const Label& label, const Verdict& verdict);

  bool forward_;
  bool backward_;
  std::atomic<std::int64_t> step_ = 0;
  std::atomic<bool> step_is_selected_ = false;
  std::atomic<int> rank_ = 0;
  std::mutex mutex_;
  std::vector<std::array<std::int64_t, 2>> counts_;  // by operator and stage
};

}  // namespace freebench
