#include "rules/harm.h"

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "common/text.h"
#include "rules/thresholds.h"

namespace freebench::rules {
namespace {

/// A bias turns as the model learns, so older steps say less of it.
constexpr std::size_t kRecentSteps = 32;
constexpr double kFading = 1 - (2.0 / kRecentSteps);

/// Two batches' gradients differ by far more than a quarter.
constexpr double kOneBatch = 1.0 / 16;

double squared(double value) { return value * value; }

/// The part of a parameter's error that lies along its gradient, unless that takes most of the gradient away.
double scale_of(const Distance& distance) {
  const double scale = distance.reference > 0 ? distance.along / squared(distance.reference) : 0;
  return scale > -kMajority ? scale : 0;
}

/// Fades `sum` and adds `sample` to it. Returns their dot product from before.
double join(Sample& sum, const Sample& sample) {
  if (sum.size() != sample.size()) sum.assign(sample.size(), 0);
  const double product = dot(sum, sample);
  for (std::size_t i = 0; i < sum.size(); ++i) sum[i] = (kFading * sum[i]) + sample[i];
  return product;
}

Sample with_norm(Sample sample, double norm) {
  const double own = std::sqrt(dot(sample, sample));
  for (double& each : sample) each = own > 0 ? each * norm / own : 0;
  return sample;
}

struct Mean {
  void add(double value) {
    ++count;
    sum += value;
    squares += value * value;
  }
  [[nodiscard]] double value() const { return count > 0 ? sum / count : 0; }
  /// The standard error.
  [[nodiscard]] double doubt() const {
    return count > 1 ? std::sqrt(std::max((squares / count) - squared(value()), 0.0) / (count - 1)) : 0;
  }

  double count = 0;
  double sum = 0;
  double squares = 0;
};

/// The three terms of a cost, each 1 where it is harmful by itself.
struct Cost {
  double noise;
  double bias;
  double lost_update;

  [[nodiscard]] double total() const { return noise + bias + lost_update; }
};

std::string figures_of(const Harm& harm) {
  return "over " + std::to_string(harm.steps) + " steps, " + relative_size(harm.noise) +
         " of the gradient is noise and " + relative_size(harm.bias) + " is bias" +
         (harm.lost_update >= kMediumSeverity
              ? ", and rounding drops " + relative_size(harm.lost_update) + " of the update"
              : "");
}

std::string why_harmful(const Cost& cost) {
  if (cost.lost_update >= std::max(cost.noise, cost.bias)) return "the weights lose much of their update";
  return cost.bias >= cost.noise ? "the same error comes back in every step"
                                 : "the error adds as much noise as a much smaller batch would";
}

}  // namespace

void HarmForecast::add(const Step& step) {
  double norm = 0;
  for (const SampledGradient& each : step.gradients) norm = std::hypot(norm, each.distance.reference);
  const auto is_finite = [](const SampledGradient& each) { return std::isfinite(each.distance.error); };
  if (!(norm > 0) || !std::ranges::all_of(step.gradients, is_finite)) return;
  Figures figures{
      .floor = step.floor, .lost_update = step.lost_update, .is_lower_bound = step.is_lower_bound};
  double repeated = 0;
  for (const auto& [name, distance, real, wide] : step.gradients) {
    const double scale = scale_of(distance);
    const double error = std::sqrt(std::max(squared(distance.error) - (scale * distance.along), 0.0)) / norm;
    Sample of_error(real.size());
    for (std::size_t i = 0; i < real.size(); ++i) of_error[i] = real[i] - ((1 + scale) * wide.at(i));
    Sums& sums = sums_[name];
    figures.error2 += squared(error);
    repeated += join(sums.error, with_norm(std::move(of_error), error));
    figures.alike += join(sums.gradient, with_norm(wide, distance.reference / norm)) / std::max(weight_, 1.0);
  }
  if (weight_ > 0) figures.repeated = repeated / weight_;
  weight_ = (kFading * weight_) + 1;
  recent_.push_back(figures);
  if (recent_.size() > kRecentSteps) recent_.pop_front();
  if (recent_.size() < kRecentSteps) return;
  if (const Harm now = of_recent_steps(); now.verdict == "harmful" && now.cost > worst_.cost) worst_ = now;
}

Harm HarmForecast::of_recent_steps() const {
  Mean error2;
  Mean repeated;
  Mean alike;
  Mean floor2;
  Mean lost;
  for (const Figures& each : recent_) {
    error2.add(each.error2);
    floor2.add(squared(kMuchWorse * each.floor));
    if (each.lost_update) lost.add(*each.lost_update);
    if (!each.repeated) continue;
    repeated.add(*each.repeated);
    alike.add(each.alike);
  }
  const double bias2 = std::clamp(repeated.value(), 0.0, error2.value());
  Harm harm{.noise = std::sqrt(error2.value() - bias2),
            .bias = std::sqrt(bias2),
            .lost_update = std::max(lost.value(), 0.0),
            .steps = std::ssize(recent_)};
  const auto cost_with = [&](double of_bias, double scale) {
    const auto beyond_floor = [&](double squares) { return std::max(squares - floor2.value(), 0.0); };
    return Cost{beyond_floor(squared(harm.noise)) / squared(kHarmfulNoise),
                beyond_floor(of_bias) / (scale * squared(kHarmfulBias)),
                squared(harm.lost_update / kHarmfulLoss)};
  };
  harm.cost = cost_with(bias2, 1).total();
  const auto unknown = [&](const std::string& why) {
    harm.reason = "it is not known whether the error harms the training: " + why;
    return harm;
  };
  const auto needs = [&](double steps) {
    harm.steps_needed = static_cast<std::int64_t>(std::ceil(steps));
    return unknown("that takes " + std::to_string(harm.steps_needed) + " more checked step" +
                   (harm.steps_needed > 1 ? "s" : ""));
  };
  if (static_cast<double>(harm.steps) < kFewValues)
    return needs(kFewValues - static_cast<double>(harm.steps));

  // Where the gradient hardly changes, neither does its rounding. And as the gradient shrinks, a bias may
  // stay.
  const double change2 = std::clamp(1 - alike.value(), kNextToNothing, 1.0);
  const bool has_one_batch = change2 < kOneBatch;
  const Cost least = cost_with(has_one_batch ? 0 : bias2 - repeated.doubt(), 1);
  if (least.total() > 1) {
    harm.verdict = "harmful";
    harm.reason = "this will harm the training, since " + why_harmful(least) + ": " + figures_of(harm);
    return harm;
  }
  if (std::ranges::any_of(recent_, &Figures::is_lower_bound))
    return unknown("the wide run could not follow all of it");
  if (cost_with(bias2 + repeated.doubt(), change2).total() <= 1) {
    harm.verdict = "harmless";
    harm.reason = "the error should not harm the training: " + figures_of(harm) +
                  (lost.count > 0 ? "" : "; the weights' update was not followed");
    return harm;
  }
  if (has_one_batch)
    return unknown("the gradient hardly changes from step to step, so bias cannot be told from noise");
  if (recent_.size() < kRecentSteps) return needs(static_cast<double>(kRecentSteps - recent_.size()));
  return unknown("it lies near the limit; " + figures_of(harm));
}

Harm HarmForecast::harm() const {
  Harm harm = of_recent_steps();
  if (worst_.verdict == "harmful" && (harm.verdict != "harmful" || worst_.cost > harm.cost)) harm = worst_;
  if (has_non_finite_) {
    harm.verdict = "harmful";
    harm.steps = std::max<std::int64_t>(harm.steps, 1);
    harm.steps_needed = 0;
    harm.reason = "this will harm the training, since a NaN or an infinity has reached it";
  } else if (harm.verdict == "harmful" && shares_ && !shares_->empty()) {
    harm.shares = *shares_;
    const ErrorShare& top = harm.shares.front();
    double of_line = 0;
    for (const ErrorShare& each : harm.shares)
      of_line += each.file == top.file && each.line == top.line ? each.share : 0;
    harm.reason += of_line > kMajority ? "; " + percent(std::min(of_line, 1.0)) + " of the bias comes from " +
                                             std::filesystem::path(top.file).filename().string() + ':' +
                                             std::to_string(top.line)
                                       : "; the bias is spread over the model";
  }
  return harm;
}

std::optional<double> HarmForecast::recent_bias() const {
  return recent_.size() > 1 ? std::optional(of_recent_steps().bias) : std::nullopt;
}

bool HarmForecast::lacks_blame() const {
  if (shares_ || has_non_finite_) return false;
  const Harm now = of_recent_steps();
  return now.verdict == "harmful" && squared(now.bias / kHarmfulBias) > kMajority * now.cost;
}

const Sample* HarmForecast::direction_of(const std::string& name) const {
  const auto found = sums_.find(name);
  return found != sums_.end() ? &found->second.error : nullptr;
}

}  // namespace freebench::rules
