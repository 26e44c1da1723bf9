#include "rules/exemptions.h"

#include "rules/diagnosis.h"
#include "rules/tolerance.h"

namespace freebench::rules {
namespace {

bool is_a(const Jump& jump, auto... families) { return (jump.seen.kernel->op->is(families) || ...); }

const Precision& coarsest_on_its_way(const Observation& seen) {
  const Precision* precision = seen.kernel->precision;
  for (const ErrorState* input : seen.inputs) precision = coarser(precision, input->precision);
  return *precision;
}

/// Noise in, and no worse noise out.
bool inherits_noise(const Jump& jump) {
  if (jump.noise == nullptr) return false;
  return jump.noise->error > kAllNoise ? jump.error > kAllNoise : jump.error <= kJump * jump.noise->error;
}

/// The terms cancel in exact arithmetic, and each run is left with its own rounding.
bool is_zero_when_exact(const Jump& jump) {
  const Observation& seen = jump.seen;
  return seen.distance.reference == 0 ||
         (is_a(jump, Family::kAdds, Family::kSums, Family::kProducts, Family::kAccumulates) &&
          is_exactly_zero(seen.distance, coarsest_on_its_way(seen), seen.wide));
}

/// The program got exactly zero, and the twin its own rounding noise.
bool is_twins_own_noise(const Jump& jump) {
  const Observation& seen = jump.seen;
  double operands = 0;
  for (const ErrorState* input : seen.inputs) operands = std::max(operands, input->norm);
  return is_a(jump, Family::kAdds, Family::kSums, Family::kAccumulates) && !is_a(jump, Family::kProducts) &&
         seen.distance.flushed == 0 && seen.wide.roundoff < coarsest_on_its_way(seen).roundoff &&
         seen.distance.error <= kJump * seen.wide.roundoff * operands;
}

/// A sum is no more than the rounding of its exact terms, or a few sums are small by chance.
bool is_small_sum(const Jump& jump) {
  const Observation& seen = jump.seen;
  if (!is_a(jump, Family::kSums)) return false;
  if (!seen.inputs.empty() || seen.experiments.operand_count() != 1)
    return jump.error <= kJump * jump.expected * chance_shrinking(seen.distance.count) && !is_own_error(seen);
  const auto [norm, count] = seen.experiments.only_operand();
  const double terms = static_cast<double>(count) / static_cast<double>(seen.distance.count);
  return seen.distance.reference <=
         kJump * seen.kernel->precision->roundoff * (norm / (is_a(jump, Family::kMeans) ? terms : 1));
}

/// The program picked a few values that happen to be near zero.
bool is_from_small_view(const Jump& jump) {
  return !jump.has_tainted_input && jump.error <= kJump * jump.seen.experiments.error_of_small_views();
}

struct Exemption {
  const char* name;
  bool (*applies)(const Jump&);
};

// Those that may experiment come last.
constexpr std::array kExemptions{
    Exemption{"inherited noise", inherits_noise},      Exemption{"exact zero", is_zero_when_exact},
    Exemption{"twin's own noise", is_twins_own_noise}, Exemption{"small sum", is_small_sum},
    Exemption{"small view", is_from_small_view},
};

}  // namespace

const char* exemption_for(const Jump& jump) {
  const auto* const found =
      std::ranges::find_if(kExemptions, [&](const Exemption& each) { return each.applies(jump); });
  return found == kExemptions.end() ? nullptr : found->name;
}

}  // namespace freebench::rules
