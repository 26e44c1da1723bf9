#include "rules/quantization.h"

#include "common/text.h"
#include "rules/kinds.h"
#include "rules/tolerance.h"

namespace freebench::rules {
namespace {

/// Smaller errors are those of bfloat16, which nobody who quantises minds.
double least_quantization_error() { return default_tolerance(kBFloat16); }

bool flushes_most(const Quantizer& quantizer) { return quantizer.flushed > kMajority; }

std::string describe(const Quantizer& found, const Precision& format, bool exceeds_grid,
                     const QuantizationStudy* study) {
  const std::string in = "In " + std::string(format.name) + ", ";
  const std::string result = "The error is " + percent(found.error) + ", where the format explains " +
                             percent(found.explained) + '.';
  if (study != nullptr && exceeds_grid && study->saturated > 0) {
    const bool is_rounded_down = study->has_powers_of_two && study->overshoot <= 2;
    return in + percent(study->saturated) + " of the values saturate or wrap: the largest is " +
           brief(study->overshoot) + " times the end of the range" +
           (is_rounded_down ? ", as a power-of-two scale has been rounded down. " : ". ") + result;
  }
  const std::string zeros = percent(found.flushed) + " of the values become 0";
  if (study == nullptr) return in + zeros + ". " + result;
  return in + zeros +
         (study->overshoot < kMajority
              ? ": the largest fills only " + percent(study->overshoot) + " of the range. "
              : ", as a few large ones set the scale. ") +
         result;
}

std::string advise(const Quantizer& found, const QuantizationStudy& study) {
  const auto mends = [&](const QuantizationStudy::Alternative& each) {
    const bool keeps_values = kJump * found.flushed < 1 || kAboveFloor * each.flushed <= found.flushed;
    return keeps_values && each.error <= kUnsound * one_rounding(*each.format);
  };
  auto best = std::ranges::find_if(study.alternatives, mends);
  if (best == study.alternatives.end())
    best = std::ranges::min_element(study.alternatives, {}, &QuantizationStudy::Alternative::error);
  if (best == study.alternatives.end()) return {};
  const bool is_rounded_down = study.has_powers_of_two && study.saturated > 0 && study.overshoot <= 2;
  return (is_rounded_down ? "Round the scale up. With " : "With ") + std::string(best->name) +
         ", the error here would be " + percent(best->error) + ", and " + percent(best->flushed) +
         " of the values would become 0.";
}

Quantizer as_biased(Quantizer found, const Precision& format, double of_nearest) {
  found.is_unsound = found.is_biased = true;
  found.explained = of_nearest;
  found.evidence = "In " + std::string(format.name) +
                   ", the values are truncated, so their errors add up and do not cancel. The error is " +
                   percent(found.error) + ", where the format explains " + percent(of_nearest) + '.';
  found.advice = "Round to nearest first: a cast to integers does not.";
  return found;
}

}  // namespace

const Precision& format_of(const QuantizerNumbers& numbers) {
  if (numbers.format != nullptr) return *numbers.format;
  const double largest = std::floor(numbers.distance.largest);
  return largest <= 2 * (kInt8.largest + 1) ? integer_with(std::min(2 * largest, 2 * kInt8.largest)) : kInt16;
}

Quantizer assess_quantizer(const QuantizerNumbers& numbers, const QuantizationStudy* study) {
  const Precision& format = format_of(numbers);
  const Distance& distance = numbers.distance;
  const auto count = static_cast<double>(distance.count);
  Quantizer found{.error = distance.of_whole().relative(),
                  .flushed = static_cast<double>(distance.flushed) / count};
  const double usual = one_rounding(format) * (numbers.truncates ? 2 : 1);
  // An error that is spread evenly over one step has a mean square of 1/12; one from truncation, of 1/3.
  const double of_nearest = std::sqrt(count / 12) / distance.reference;
  const double of_grid =
      format.grid == Precision::Grid::kInteger ? of_nearest * (numbers.truncates ? 2 : 1) : usual;
  const bool exceeds_grid = found.error > kUnsound * of_grid;
  const bool wastes_range =
      found.error > (flushes_most(found) ? kFlushingError : kToleratedRoundings) * usual;
  found.is_unsound = (exceeds_grid || wastes_range) && found.error > least_quantization_error();
  found.explained = !found.is_unsound ? found.error
                    : exceeds_grid    ? std::min(of_grid, kToleratedRoundings * usual)
                                      : usual;
  if (!found.is_unsound && numbers.is_biased && found.error > kTruncating * of_nearest)
    return as_biased(found, format, of_nearest);
  if (!is_doubtful(found)) return found;
  Quantizer shown = found;
  shown.explained = found.is_unsound ? found.explained : usual;
  found.evidence = describe(shown, format, exceeds_grid, study);
  if (study != nullptr) found.advice = advise(found, *study);
  return found;
}

bool is_doubtful(const Quantizer& quantizer) { return quantizer.is_unsound || quantizer.flushed > 0; }

bool is_worse(const Quantizer& quantizer, const Quantizer& other) {
  return std::tie(quantizer.is_unsound, quantizer.flushed) > std::tie(other.is_unsound, other.flushed);
}

double format_error(const Quantizer& quantizer) {
  const Precision& format = *quantizer.kernel->precision;
  return format.grid == Precision::Grid::kInteger ? quantizer.explained
                                                  : std::min(quantizer.explained, one_rounding(format));
}

bool loses_too_much(const Quantizer& quantizer) { return quantizer.is_unsound || flushes_most(quantizer); }

std::optional<Verdict> assess_axis(double error) {
  if (!(error > least_quantization_error())) return std::nullopt;
  return Verdict{.kind = classify({.is_quantized = true}),
                 .error = error,
                 .limit = least_quantization_error(),
                 .evidence = "The values were scaled along one axis, and are scaled back along another.",
                 .is_shared = true,
                 .advice = "Give the scale the shape here that it had when the values were quantised."};
}

void blame_scale(Cause& cause) {
  if (!cause.is_of_range || cause.is_shared ||
      (cause.kind != Kind::kOverflow && cause.kind != Kind::kUnderflow))
    return;
  cause.evidence = "A quantiser's scale leaves the range of its own dtype. " + cause.evidence;
  cause.advice = "Compute and keep the scale in float32.";
  cause.kind = classify({.is_quantized = true});
}

}  // namespace freebench::rules
