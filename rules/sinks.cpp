#include "rules/sinks.h"

#include <algorithm>
#include <cmath>

#include "rules/excuses.h"
#include "rules/quantization.h"
#include "rules/tolerance.h"

namespace freebench::rules {
namespace {

double share_of(const SinkError& sink, double Link::* part) {
  double share = 0;
  for (const auto& [link, weight] : sink.ends) share += weight * (*link).*part;
  return share;
}

/// A quantiser's format is no excuse for what it loses beyond that.
bool has_poor_quantizer(const SinkError& sink) {
  return std::ranges::any_of(sink.ends, [](const Source& end) {
    return end.link->worst_quantizer && loses_too_much(*end.link->worst_quantizer);
  });
}

/// Whoever asks for less than ordinary rounding wants to see that too. And in float64 the twin is itself a
/// run on moved inputs.
bool needs_floor(const SinkError& sink) {
  const bool is_strict = sink.chosen_tolerance && *sink.chosen_tolerance < default_tolerance(*sink.precision);
  return !is_strict && sink.precision != &kFloat64;
}

bool has_few_values(const SinkError& sink) { return static_cast<double>(sink.count) < kFewValues; }

/// By how much the draws so far may have fallen short. However many values a sink has, they may move in only
/// a few directions.
double doubt_of_floor(const SinkError& sink) {
  return chance_shrinking(sink.draws * std::min(sink.count, static_cast<std::int64_t>(kFewValues)));
}

/// The largest distance that a floor would excuse if it were certain.
double without_chance(const SinkError& sink, double floor) {
  const double least = sink.precision->is_quantized() ? 0 : one_rounding(*sink.precision) * sink.norm;
  // The flips grow with the roundings, and their error only with the root of their number.
  const double times = share_of(sink, &Link::of_flips) > kMajority ? std::sqrt(kAboveFloor) : kAboveFloor;
  return (has_poor_quantizer(sink) ? kUnsound : times) * std::max(floor, least);
}

struct Excuse {
  const char* text;
  bool (*applies)(const SinkError&);
};

/// The first that applies is given. Those that need no replay come first.
constexpr std::array kExcuses{
    Excuse{kZero,
           [](const SinkError& sink) {
             return sink.is_zero || share_of(sink, &Link::of_zero) > kMajority ||
                    (sink.is_logged && share_of(sink, &Link::of_unresolved) > kMajority);
           }},
    Excuse{kResidual,
           [](const SinkError& sink) {
             return (sink.residual && sink.residual->is_only_measured()) || sink.from_residuals > kMajority;
           }},
    Excuse{kNoReplay, [](const SinkError& sink) { return needs_floor(sink) && !sink.floor; }},
    Excuse{kAtFloor,
           [](const SinkError& sink) {
             return needs_floor(sink) && sink.distance <= sink.ordinary(sink.floor.value_or(0));
           }},
    // How many choices flip differs too much from step to step.
    Excuse{kNoReplay,
           [](const SinkError& sink) {
             return sink.is_floor_borrowed && needs_floor(sink) &&
                    share_of(sink, &Link::of_flips) + share_of(sink, &Link::of_kinks) > kMajority;
           }},
    Excuse{kNearTies,
           [](const SinkError& sink) {
             return sink.comes_from_ties ||
                    (sink.is_logged && sink.count <= 1 && share_of(sink, &Link::of_flips) > kMajority);
           }},
    Excuse{kSpread, [](const SinkError& sink) { return sink.is_part && sink.is_spread; }},
};

}  // namespace

double SinkError::tolerance() const {
  if (chosen_tolerance) return *chosen_tolerance;
  const Precision& of_values = has_poor_quantizer(*this) ? kBFloat16 : *precision;
  return is_part ? far_off(of_values) : default_tolerance(of_values);
}

std::optional<double> SinkError::relative_floor() const {
  return floor && norm > 0 ? std::optional(*floor / norm) : std::nullopt;
}

void SinkError::add_draw(double moved) {
  floor = std::sqrt(((draws * std::pow(floor.value_or(0), 2)) + (moved * moved)) / (draws + 1));
  ++draws;
}

double SinkError::ordinary(double of_floor) const {
  return without_chance(*this, of_floor) * (draws > 0 && has_few_values(*this) ? doubt_of_floor(*this) : 1);
}

Judgement judge(const SinkError& sink) {
  if (!(sink.error > sink.tolerance())) return {};
  for (const Excuse& excuse : kExcuses) {
    if (excuse.applies(sink)) return {.excuse = excuse.text};
  }
  const bool may_be_zero = sink.reach != Reach::kGradient && share_of(sink, &Link::of_unresolved) > kMajority;
  return {.is_fault = true, .is_minor = sink.is_logged || may_be_zero};
}

bool needs_another_draw(const SinkError& sink) {
  if (sink.draws >= (has_few_values(sink) ? 8 : 4) || !needs_floor(sink) || !(sink.error > sink.tolerance()))
    return false;
  const double limit = without_chance(sink, sink.floor.value_or(0));
  return sink.distance > limit && sink.distance < limit * doubt_of_floor(sink);
}

}  // namespace freebench::rules
