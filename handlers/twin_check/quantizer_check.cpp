#include "handlers/twin_check/quantizer_check.h"

#include "compare/measures.h"
#include "rules/runs.h"

namespace freebench::handlers {
namespace {

/// The median stands for a zero point, which is a tensor of the program's that no call names as such.
void remove_zero_point(compare::Quantized& tensors) {
  constexpr std::int64_t kSamples = 1024;
  const at::Tensor flat = tensors.before.flatten();
  const at::Tensor centre = flat.slice(0, 0, std::nullopt, (flat.numel() / kSamples) | 1).median().round();
  tensors.after = tensors.after.to(centre.scalar_type()).sub(centre);
  tensors.before = tensors.before.sub(centre);
}

}  // namespace

compare::Lazy<QuantizerCheck::Judged> QuantizerCheck::judge(const perturb::Quantization::Step& step,
                                                            const Label& label, compare::Readout* readout) {
  compare::Quantized tensors = step.tensors;
  if (step.is_shifted) remove_zero_point(tensors);
  const double tiny = step.format != nullptr ? step.format->smallest_normal : 1;
  const auto numbers = [format = step.format, truncates = step.truncates, is_biased = step.is_biased,
                        measured = compare::measure(tensors.after, tensors.before, {.tiny = tiny}, readout)] {
    return rules::QuantizerNumbers{format, truncates, measured->distance, is_biased};
  };
  const auto conclude = [numbers, clamped_at = step.clamped_at,
                         high = tensors.high](const QuantizationStudy* study) {
    const bool saturates = study != nullptr ? study->saturated > 0 : numbers().distance.largest > high;
    Judged judged{rules::assess_quantizer(numbers(), study), &rules::format_of(numbers())};
    if (judged.quantizer.is_unsound && saturates) judged.blamed = clamped_at;
    return judged;
  };
  if (readout != nullptr) return compare::Lazy<Judged>([conclude] { return conclude(nullptr); });
  const Judged first = conclude(nullptr);
  const rules::Quantizer& found = first.quantizer;
  if (!rules::is_doubtful(found) || found.is_biased) return first;
  Studied& known = studied_[{label.place, label.stage, tensors.before.numel()}];
  if (found.is_unsound || rules::is_much_worse(known.error, found.error) ||
      rules::is_much_worse(known.flushed, found.flushed)) {
    if (tensors.high == 0) tensors.low = -(tensors.high = first.format->largest);
    known = {found.error, found.flushed, compare::study(tensors, *first.format)};
    if (step.is_shifted && step.tensors.high > 0) {  // the range goes with the zero point
      const QuantizationStudy shifted = compare::study(step.tensors, *first.format);
      std::tie(known.study.saturated, known.study.overshoot) = std::tie(shifted.saturated, shifted.overshoot);
    }
  }
  return conclude(&known.study);
}

}  // namespace freebench::handlers
