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

bool has_unsound_quantizer(const SinkError& sink) {
  return std::ranges::any_of(sink.ends, [](const Source& end) {
    return end.link->worst_quantizer && end.link->worst_quantizer->is_unsound;
  });
}

/// Whoever asks for less than ordinary rounding wants to see that too. And in float64 the twin is itself a
/// run on moved inputs.
bool needs_floor(const SinkError& sink) {
  const bool is_strict = sink.chosen_tolerance && *sink.chosen_tolerance < default_tolerance(*sink.precision);
  return !is_strict && sink.precision != &kFloat64;
}

struct Excuse {
  const char* text;
  bool (*applies)(const SinkError&);
};

/// The first that applies is given. Those that need no replay come first.
constexpr std::array kExcuses{
    Excuse{kZero, [](const SinkError& sink) { return share_of(sink, &Link::of_zero) > kMajority; }},
    Excuse{kResidual,
           [](const SinkError& sink) {
             return sink.residual && sink.residual->is_measured && !sink.residual->is_trained_on;
           }},
    Excuse{kNoReplay, [](const SinkError& sink) { return needs_floor(sink) && !sink.floor; }},
    Excuse{kAtFloor,
           [](const SinkError& sink) {
             return needs_floor(sink) && sink.distance <= sink.ordinary(sink.floor.value_or(0));
           }},
    Excuse{kNearTies, [](const SinkError& sink) { return sink.comes_from_ties; }},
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

double SinkError::ordinary(double of_floor) const {
  const double least = precision->is_quantized() ? 0 : one_rounding(*precision) * norm;
  // The flips grow with the roundings, and their error only with the root of their number.
  const double times = share_of(*this, &Link::of_flips) > kMajority ? std::sqrt(kAboveFloor) : kAboveFloor;
  return (has_unsound_quantizer(*this) ? kUnsound : times) * std::max(of_floor, least);
}

Judgement judge(const SinkError& sink) {
  if (!(sink.error > sink.tolerance())) return {};
  for (const Excuse& excuse : kExcuses) {
    if (excuse.applies(sink)) return {.excuse = excuse.text};
  }
  const bool may_be_zero = sink.reach != Reach::kGradient && share_of(sink, &Link::of_unresolved) > kMajority;
  return {.is_fault = true, .is_minor = sink.is_logged || may_be_zero};
}

bool needs_another_draw(const SinkError& sink, int draws) {
  constexpr int kMostDraws = 4;
  // However many values a sink has, they may move in only a few directions.
  constexpr std::int64_t kMostDirections = 8;
  const double ordinary = sink.ordinary(sink.floor.value_or(0));
  return draws < kMostDraws && judge(sink).is_fault && needs_floor(sink) &&
         sink.distance < ordinary * chance_shrinking(draws * std::min(sink.count, kMostDirections));
}

}  // namespace freebench::rules
