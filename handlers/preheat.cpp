// Checks by ratio while it learns a limit for each operator and dtype from a CPU reference. docs/method.md
// has the rule.
#include <algorithm>
#include <mutex>

#include "handlers/criterion.h"
#include "handlers/handler.h"
#include "handlers/limits.h"

namespace freebench::handlers {
namespace {

constexpr double kFirstLimit = 2.05;

class Preheat final : public Handler {
 public:
  Preheat(const Options& options, Ledger& ledger)
      : ledger_(ledger), steps_(options.preheat_steps), most_samples_(options.preheat_samples) {
    for (const auto& [key, limit] : load_limits(options)) {
      learners_[key].learnt = limit;
      ledger_.learnt(limit);
    }
  }

  void handle(Trial& trial) override {
    measure(trial, /*for_ratio=*/true);
    std::unique_lock lock(mutex_);
    step_had_calls_ = true;
    const LimitKey key = key_of(trial);
    Learner& learner = learners_[key];
    if (learner.learnt.api.empty()) {
      learner.learnt = {.api = std::get<0>(key),
                        .stage = std::get<1>(key),
                        .dtype = std::get<2>(key),
                        .limit = kFirstLimit};
    }
    learner.least = trial.precision->ratio_limit;
    const double limit = learner.learnt.limit;
    const bool is_sample = next_is_sample(learner);
    lock.unlock();

    const std::optional<bool> agrees = is_sample ? std::optional(agrees_with_cpu(trial)) : std::nullopt;
    const double error =
        enter(ledger_, trial, [&](const ResultPair& pair) { return assess_ratio(trial, pair, limit); });
    if (!agrees) return;
    lock.lock();
    (*agrees ? learner.agreeing : learner.disagreeing).push_back(1 + error);
  }

  void end_step() override {
    const std::scoped_lock lock(mutex_);
    if (!std::exchange(step_had_calls_, false)) return;
    for (auto& [key, learner] : learners_) {
      adjust(learner);
      ledger_.learnt(learner.learnt);
      if (learner.calls > 0) learner.calls_per_step = learner.calls;
      learner.calls = 0;
      learner.agreeing.clear();
      learner.disagreeing.clear();
    }
    ++step_;
  }

 private:
  struct Learner {
    LearntLimit learnt;
    double least = 1;  // the dtype's own limit
    std::int64_t calls_per_step = 0;
    std::int64_t calls = 0;  // in this step, like the samples' ratios below
    std::vector<double> agreeing;
    std::vector<double> disagreeing;
  };

  /// Each step samples the next few calls, so that the preheat as a whole passes over all of them.
  bool next_is_sample(Learner& learner) const {
    const std::int64_t call = learner.calls++;
    const std::int64_t calls = learner.calls_per_step;
    if (calls == 0 || step_ >= steps_ || learner.learnt.frozen) return false;
    const std::int64_t samples = std::min((calls + steps_ - 1) / steps_, most_samples_);
    const std::int64_t first = (step_ - 1) * samples % calls;
    return call < calls && (call - first + calls) % calls < samples;
  }

  static bool agrees_with_cpu(const Trial& trial) {
    Trial on_cpu = trial.against_cpu();
    measure(on_cpu, /*for_ratio=*/true);
    return std::ranges::none_of(
        on_cpu.pairs, [&](const ResultPair& pair) { return assess_ratio(on_cpu, pair).verdict.has_value(); });
  }

  static void adjust(Learner& learner) {
    double& limit = learner.learnt.limit;
    const double sound = learner.agreeing.empty() ? 0 : std::ranges::max(learner.agreeing);
    if (!learner.disagreeing.empty()) {
      const double unsound = std::ranges::min(learner.disagreeing);
      if (unsound <= sound) return;  // the ratio does not tell them apart
      limit = std::min(limit, unsound);
      learner.learnt.frozen = true;
    } else if (!learner.agreeing.empty()) {
      limit = 1 + ((limit - 1) * (sound > limit ? 2 : 0.5));
    }
    limit = std::max(limit, learner.least);
  }

  Ledger& ledger_;
  std::int64_t steps_;
  std::int64_t most_samples_;
  std::mutex mutex_;
  std::map<LimitKey, Learner> learners_;
  std::int64_t step_ = 0;  // counts only the steps in which something was checked
  bool step_had_calls_ = false;
};

}  // namespace

std::unique_ptr<Handler> make_preheat(const Options& options, Ledger& ledger, Agenda& /*agenda*/) {
  return std::make_unique<Preheat>(options, ledger);
}

}  // namespace freebench::handlers
