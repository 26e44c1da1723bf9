// Handler "preheat": checks by ratio while it learns a limit for each operator and dtype from a CPU
// reference.
#include <algorithm>
#include <mutex>

#include "handlers/check.h"

namespace freebench::handlers {
namespace {

class Preheat final : public CallCheck {
 public:
  explicit Preheat(Context& context)
      : CallCheck(context),
        steps_(context.options.preheat_steps),
        most_samples_(context.options.preheat_samples) {
    for (const auto& [key, limit] : limits_) {
      learners_[key].learnt = limit;
      context.report.learnt(limit);
    }
  }

  compare::Lazy<Measurement> handle(CheckedCall& checked) override {
    measure(checked, context_.queue, /*for_ratio=*/true);
    std::unique_lock lock(mutex_);
    step_had_calls_ = true;
    const LimitKey key = key_of(checked);
    Learner& learner = learners_[key];
    if (learner.learnt.api.empty()) {
      learner.learnt = {.api = std::get<0>(key),
                        .stage = std::get<1>(key),
                        .dtype = std::get<2>(key),
                        .limit = rules::kFirstPreheatLimit};
    }
    learner.precision = checked.precision;
    const double limit = learner.learnt.limit;
    const bool is_sample = next_is_sample(learner);
    lock.unlock();

    const std::optional<bool> agrees = is_sample ? std::optional(agrees_with_cpu(checked)) : std::nullopt;
    const Measurement measured =
        judge(checked, [&](const rules::Comparison& each) { return assess_ratio(each, limit); });
    if (!agrees) return measured;
    lock.lock();
    (*agrees ? learner.agreeing : learner.disagreeing).push_back(1 + measured.error);
    return measured;
  }

  void end_step() override {
    CallCheck::end_step();
    const std::scoped_lock lock(mutex_);
    if (!std::exchange(step_had_calls_, false)) return;
    for (auto& [key, learner] : learners_) {
      rules::adjust_limit(learner.learnt, *learner.precision, learner.agreeing, learner.disagreeing);
      context_.report.learnt(learner.learnt);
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
    const Precision* precision = &kFloat64;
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

  bool agrees_with_cpu(CheckedCall checked) {
    checked.rerun(checked, perturb::find_layer("to_cpu"), context_.queue);
    measure(checked, context_.queue, /*for_ratio=*/true);
    return std::ranges::none_of(checked.pairs, [&](const auto& each) {
      return assess_ratio(comparison(checked, each)).verdict.has_value();
    });
  }

  std::int64_t steps_;
  std::int64_t most_samples_;
  std::mutex mutex_;
  std::map<LimitKey, Learner> learners_;
  std::int64_t step_ = 0;  // counts only the steps in which something was checked
  bool step_had_calls_ = false;
};

std::unique_ptr<CallCheck> make_preheat(Context& context) { return std::make_unique<Preheat>(context); }

const bool kPreheat = add_handler("preheat", {.traits = {.learns_ratio = true}, .make = make_preheat});

}  // namespace

}  // namespace freebench::handlers
