// Takes the scanned calls in order, as their numbers reach the host, and enters what they show in the report.
#pragma once

#include <deque>

#include "compare/extremes.h"
#include "handlers/context.h"
#include "rules/growth.h"
#include "rules/nan_origins.h"

namespace freebench::handlers {

/// Its owner's lock guards it. Work that may call the host is handed out, to be done without that lock.
class ScanLog {
 public:
  struct Event {
    rules::ScannedCall call;
    std::vector<std::pair<std::size_t, compare::DeviceExtremes::Slot>> late;  ///< by the tensor's index
    std::function<void(const rules::ScannedCall&)> instead;                   ///< for what is no call
  };
  using Work = std::vector<std::function<void()>>;

  explicit ScanLog(Context& context) : context_(context) {}

  /// Whether a call that is added now would have to wait for earlier ones.
  [[nodiscard]] bool is_behind() const { return !events_.empty(); }
  /// Returns what NanOrigins::add does, if the call could be taken at once.
  std::shared_ptr<rules::NanOrigin> add(Event event);
  void then(std::function<void()> work) {
    add({.instead = [work = std::move(work)](const auto& /*call*/) { work(); }});
  }
  /// Takes all that has arrived; or waits, and takes all.
  void catch_up(bool waits);

  /// `is_checked`: the step's layer has had its say, and what that has found is not said again.
  void end_step(std::int64_t step, bool is_checked);
  Work take_work() { return std::exchange(work_, {}); }
  /// Why the run is to stop; empty if it need not. Each reason is given once.
  std::string reason_to_stop();

  rules::NanOrigins origins;

 private:
  std::shared_ptr<rules::NanOrigin> take(Event& event);
  void note_stop(rules::NanOrigin& origin);
  void enter(const rules::NanOrigin& origin, Verdict verdict, bool is_checked);
  void announce(std::vector<rules::Growth::Forecast> forecasts);

  Context& context_;
  std::deque<Event> events_;
  rules::Growth growth_;
  double range_used_ = 0;
  std::int64_t next_warning_ = 0;           // the step
  std::atomic<bool> has_received_ = false;  // a NaN
  std::string stop_;
  Work work_;
};

}  // namespace freebench::handlers
