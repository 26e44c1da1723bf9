#include "common/binades.h"

#include <algorithm>
#include <cmath>

namespace freebench {
namespace {

constexpr int kLeastGap = 4;  // in binades
/// n values of a continuous distribution lie g binades below all others once in 2^(n g) times.
constexpr double kLeastSurprise = 20;
constexpr double kConstantSpread = 1.0 / 32;  // a mask of -10000 that was added to scores is within it

double least_of(int binade) { return std::ldexp(1.0, binade + Binades::kLowest); }

bool is_constant(const Binades::Sums& sums) {
  const double mean = sums.reference / sums.count;
  return (sums.reference2 / sums.count) - (mean * mean) <= std::pow(kConstantSpread * mean, 2);
}

}  // namespace

void merge(Binades& into, const Binades& more) {
  for (int i = 0; i < Binades::kCount; ++i) {
    into.sums[i].count += more.sums[i].count;
    into.sums[i].reference += more.sums[i].reference;
    into.sums[i].reference2 += more.sums[i].reference2;
    into.sums[i].error2 += more.sums[i].error2;
  }
}

Rest rest_of(const Binades& binades, std::int64_t count) {
  double below = 0;
  for (const Binades::Sums& each : binades.sums) below += each.count;
  Rest rest;
  int top = -1;  // the rest's highest binade
  double above = 0;
  bool are_constant = true;
  for (int i = Binades::kCount - 1, first = -1, last = -1; i >= 0; --i) {
    const Binades::Sums& sums = binades.sums[i];
    if (sums.count == 0) continue;
    first = std::max(first, i);
    const int gap = (above <= below ? first : are_constant ? last : -1) - i - 1;
    if (gap >= kLeastGap && below * gap >= kLeastSurprise) {
      rest = {.count = count - static_cast<std::int64_t>(above), .bound = least_of(last)};
      top = i;
    }
    if (least_of(i) < kLeastHuge) break;
    above += sums.count;
    below -= sums.count;
    are_constant = are_constant && is_constant(sums);
    last = i;
  }
  for (int i = 0; i <= top; ++i) {
    rest.error = std::hypot(rest.error, least_of(i) * std::sqrt(binades.sums[i].error2));
    rest.reference = std::hypot(rest.reference, least_of(i) * std::sqrt(binades.sums[i].reference2));
  }
  return rest;
}

}  // namespace freebench
