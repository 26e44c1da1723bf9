// The running totals of a session. Its memory grows with the sites of a program and by one Accuracy for each
// step, not with its calls.
#pragma once

#include <freebench/report.h>

#include <array>
#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <span>
#include <tuple>

#include "common/attempt.h"
#include "common/label.h"
#include "report/statistics.h"
#include "rules/verdict.h"

namespace freebench {

/// The scalar for a step's largest value, as a share of the largest that its dtype holds.
inline constexpr std::string_view kRangeUsed = "freebench/range_used";

/// Places, by operator.
using Suspects = std::map<const std::string*, std::set<const Place*>>;

/// Every call is counted exactly once, as checked, skipped or failed. Safe to use from several threads.
class ReportBuilder final : public SkipCounter {
 public:
  struct Callbacks {
    std::function<const Place*()> locate;  ///< the place of the call in progress
    std::function<void(const std::string&)> warn;
    std::function<void(const Label&, const Verdict&)> flagged;  ///< for calls with an alias
    std::function<std::string(const Label&, const Verdict&)>
        reproduce;  ///< returns the path of a file, if it wrote one
    std::function<std::string(const Label&, Kind)> accepted_by;  ///< in words; empty if nothing accepts it
    std::function<std::string(const Place&)> package_of;
  };
  explicit ReportBuilder(Callbacks callbacks) : callbacks_(std::move(callbacks)) {}

  /// For the statistics alone: a call with this name was made, whatever becomes of it.
  void called(const Label& label);
  void checked(Label label, const Measurement& measured);
  void recorded() { checked_.fetch_add(1, std::memory_order_relaxed); }
  void scanned() { scanned_.fetch_add(1, std::memory_order_relaxed); }
  void skipped(Skip reason) override {
    skipped_.at(static_cast<std::size_t>(reason)).fetch_add(1, std::memory_order_relaxed);
  }
  /// The first one is also a warning.
  void failed(const std::string& op, std::string_view what) override;

  /// Adds a call to its site's finding, with a verdict for each result that failed.
  /// It takes the place of `replaces`, a site that was entered for the same fault on less evidence.
  void flag(Label label, std::span<const Verdict> verdicts, const Label* replaces = nullptr);
  /// Counts one more call at a site that was flagged before. Returns false if it was not.
  bool recur(const Label& label);
  /// While a step is checked only in part, nothing can be followed to its effect: a known site is only
  /// counted, and a new one becomes a note.
  void set_partial(bool is_partial) { is_partial_ = is_partial; }
  /// Calls that were never seen, by what holds them.
  void unseen(const std::string& what, std::int64_t count = 1);
  void learnt(const LearntLimit& limit);
  void add(const Accuracy& step);
  [[nodiscard]] bool has_accuracy() const;
  void conclude(Agreement agreement);
  /// As of this step. From then on it decides the severity of errors that reach the gradient.
  void forecast(std::int64_t step, Harm harm);
  /// Whether a layer other than `layer` has found a NaN or an infinity in one of these steps.
  [[nodiscard]] bool has_non_finite(std::int64_t first, std::int64_t last, std::string_view layer = {}) const;
  /// Gives the NaNs and infinities that were first found in this step their batch.
  void add_batch(std::int64_t step, const std::string& path);

  /// By step and name.
  using Scalars = std::map<std::int64_t, std::map<std::string, double>>;
  /// A step keeps the largest value of each name, which must be static text.
  void add_scalar(std::int64_t step, std::string_view name, double value);
  Scalars take_scalars();

  void dropped_twins(std::int64_t count) { twins_dropped_ += count; }

  /// Warns, and keeps the message for the report. The same message is given once.
  void warn(const std::string& message);

  /// Moves everything found so far into one step.
  void renumber(std::int64_t step);

  /// How often a site was added or replaced: among all, and among the findings.
  [[nodiscard]] std::int64_t site_changes() const { return site_changes_; }
  [[nodiscard]] std::int64_t finding_changes() const { return finding_changes_; }
  /// The calls that were flagged, or came near to it.
  [[nodiscard]] Suspects suspects() const;
  [[nodiscard]] Report build(int rank) const;
  /// Only the coverage, and the sites and steps that are new since the last call.
  Report progress(int rank);

 private:
  /// The scan and a layer may find the same fault, in different steps. The lock is held.
  void join_scan(Label& label, bool is_excused) const;

  struct Entry {
    Finding finding;
    std::int64_t order;  // of discovery
    std::string_view dtype;
    std::int64_t last_step = 0;
    bool has_changed = false;
    bool is_minor = false;
    std::string gain;  // outlasts a worse call in a step without replays
  };

  Entry* find(const Label& label);
  void keep_scalar(std::int64_t step, std::string_view name, double value);
  [[nodiscard]] Coverage coverage() const;
  [[nodiscard]] Finding finding_of(const Entry& entry, int rank) const;
  /// The findings and the notes, of which each stands for all the sites that have one cause.
  void add_findings(Report& report, bool only_changed) const;

  Callbacks callbacks_;

  std::atomic<std::int64_t> checked_ = 0;
  std::atomic<std::int64_t> scanned_ = 0;
  std::atomic<std::int64_t> twins_dropped_ = 0;
  std::array<std::atomic<std::int64_t>, kSkipNames.size()> skipped_{};
  std::atomic<std::int64_t> site_changes_ = 0;
  std::atomic<std::int64_t> finding_changes_ = 0;
  std::atomic<bool> is_partial_ = false;
  mutable std::mutex mutex_;
  Statistics statistics_;
  std::map<std::tuple<const std::string*, Stage, const Place*, std::string_view, bool>, Entry>
      sites_;  // the last: is a note
  std::map<std::tuple<std::string, std::string, std::string>, LearntLimit> limits_;
  std::map<std::string, std::int64_t> failed_;
  std::map<std::string, std::int64_t> unseen_;
  Suspects suspects_;
  std::deque<Accuracy> accuracy_;
  std::size_t accuracy_given_ = 0;  // by progress()
  std::vector<std::string> warnings_;
  Agreement agreement_;
  Harm harm_;
  std::map<std::pair<std::int64_t, std::string_view>, double> scalars_;
};

}  // namespace freebench
