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
#include "session/pace.h"

namespace freebench {

/// The thread that holds `mutex` may need the host's own lock, which this one may hold.
template <class Mutex>
std::unique_lock<Mutex> lock_politely(Mutex& mutex, Host& host) {
  std::unique_lock lock(mutex, std::try_to_lock);
  if (!lock) host.let_others_run([&] { lock.lock(); });
  return lock;
}

class Context {
 public:
  Context(Options chosen, std::shared_ptr<Host> front, Place fallback);

  /// Names the call in progress, and counts it.
  Label label(const intercept::Operator& op) { return label(op, current_stage()); }
  Label label(const intercept::Operator& op, Stage stage);
  /// Recomputation within a backward pass counts as forward.
  Stage current_stage();

  /// Why the filters by operator and module, or the budget, leave the call out. May fill in its place.
  std::optional<Skip> excludes(Label& label);
  /// The same for every call that is named after this operator, where that can be told without looking at it.
  std::optional<Skip> excludes(const intercept::Operator& op);
  /// Whether a call of this step has been selected.
  [[nodiscard]] bool is_engaged() const { return is_engaged_; }

  [[nodiscard]] bool checks(Stage stage) const { return stage == Stage::kForward ? forward_ : backward_; }

  /// Whether the filters by step and rank, and the budget, let this step through.
  [[nodiscard]] bool step_is_selected() const { return depth_ != Depth::kNone; }
  /// Why calls of a step that is not selected are left out.
  [[nodiscard]] Skip step_skip() const { return step_skip_; }
  [[nodiscard]] Depth depth() const { return depth_; }
  /// Checks all of the rest of this step.
  void deepen() { depth_ = Depth::kFull; }
  [[nodiscard]] std::int64_t step() const { return step_; }
  void begin_step(std::int64_t step, int rank);

  const Options options;
  const std::shared_ptr<Host> host;
  std::set<std::string> layer_names;  ///< what the labels' `layer` points to
  Locator locator;
  Ledger ledger;
  Destination destination;
  Agenda agenda;
  Pace pace;
  Filter filter;
  Reproducers reproducers;

 private:
  enum class Choice : std::uint8_t { kUnknown, kNever, kMaybe };

  std::string reproduce(const Label& label, const Verdict& verdict);

  bool forward_;
  bool backward_;
  bool has_aliases_;
  std::atomic<std::int64_t> step_ = 0;
  std::atomic<Depth> depth_ = Depth::kNone;
  std::atomic<Skip> step_skip_ = Skip::kFiltered;
  std::atomic<bool> is_engaged_ = false;
  std::array<std::atomic<Choice>, 4096> choices_{};  // of the filter, by operator
  std::atomic<int> rank_ = 0;
  std::mutex mutex_;
  std::vector<std::array<std::int64_t, 2>> counts_;  // by operator and stage
  Suspects suspects_;                                // in a step that checks only those
};

}  // namespace freebench
