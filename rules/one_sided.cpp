#include "rules/one_sided.h"

#include <cmath>

#include "common/text.h"
#include "rules/thresholds.h"

namespace freebench::rules {

std::optional<Verdict> OneSidedErrors::add(const Label& label, const Distance& own,
                                           const Precision& precision) {
  constexpr int kLeastCalls =
      3;  // which are the 1st, the 4th and the 16th at a line, or those of as many layers
  constexpr double kAllAlike = 0.95;  // values that are all the same are all rounded one way
  const double error = own.of_whole().relative();
  // With so few values, an angle beyond 60 degrees would not be rare.
  if (static_cast<double>(own.count) < std::pow(kUnlikelyDraw / kMajority, 2) || !(error > kLeastVariation) ||
      error > kMuchWorse * precision.roundoff)
    return std::nullopt;
  const double cosine = own.along / (own.error * own.reference);
  if (std::abs(cosine) > kAllAlike) return std::nullopt;
  Signs& signs = signs_[{label.op, label.stage, label.place->file, label.place->line, &precision}];
  ++signs.calls;
  if (std::abs(cosine) > kMajority) signs.sum += cosine > 0 ? 1 : -1;
  if (signs.calls != kLeastCalls || std::abs(signs.sum) < signs.calls) return std::nullopt;
  return Verdict{
      .kind = Kind::kInaccurateKernel,
      .error = error,
      .evidence = "In each of the calls that were sampled, its results are too " +
                  std::string(signs.sum < 0 ? "small" : "large") + ", by " +
                  relative_size(std::abs(cosine) * error) +
                  " on average. That is less than one rounding, but it adds up over layers and steps.",
      .advice = "Round the results to nearest, where the kernel now cuts bits off."};
}

}  // namespace freebench::rules
