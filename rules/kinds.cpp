#include "rules/kinds.h"

namespace freebench::rules {

// The first symptom that is there decides: each can bring about those below it.
Kind classify(const Symptoms& symptoms) {
  if (symptoms.is_compiled) return Kind::kCompiler;
  if (symptoms.is_not_slope) return Kind::kWrongGradient;
  if (symptoms.is_quantized) return Kind::kQuantization;
  if (symptoms.varies) return Kind::kNondeterministic;
  if (symptoms.moved_by_noise) return Kind::kIllConditioned;
  if (symptoms.exceeds_range) return Kind::kOverflow;
  if (symptoms.underflows) return Kind::kUnderflow;
  if (symptoms.is_non_finite) return Kind::kNan;
  if (symptoms.amplifies) return Kind::kIllConditioned;
  if (symptoms.loses_increments) return Kind::kAbsorption;
  if (symptoms.cancels) return Kind::kCancellation;
  return symptoms.is_own ? Kind::kInaccurateKernel : Kind::kRounding;
}

}  // namespace freebench::rules
