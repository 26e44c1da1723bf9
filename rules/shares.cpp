#include "rules/shares.h"

#include <algorithm>

#include "common/text.h"
#include "rules/kinds.h"
#include "rules/tolerance.h"

namespace freebench::rules {

void ShareSums::add(const Kernel& kernel, bool has_own_choices, bool underflows, double share) {
  if (share == 0 || !std::isfinite(share)) return;
  Sum& sum =
      sums_.try_emplace({kernel.label.place, kernel.label.op}, Sum{.order = sums_.size()}).first->second;
  (follows_branch(kernel, has_own_choices) ? sum.site.of_branches : sum.site.share) += share;
  if (sum.site.kernel && share <= sum.largest) return;
  sum.site.kernel = std::make_shared<const Kernel>(kernel);
  sum.site.underflows = underflows;
  sum.largest = share;
}

std::vector<SiteShare> ShareSums::sorted() const {
  std::vector<SiteShare> sites(sums_.size());
  for (const auto& [site, sum] : sums_) sites[sum.order] = sum.site;
  std::ranges::stable_sort(sites, std::greater(), &SiteShare::share);
  return sites;
}

double share_of_branches(std::span<const SiteShare> sites) {
  double sum = 0;
  for (const SiteShare& site : sites) sum += site.of_branches;
  return sum;
}

std::optional<Cause> diagnose_shares(std::span<const SiteShare> sites, double error, double tolerance,
                                     const Precision& precision, const std::string& parameter) {
  if (sites.empty() || error <= tolerance) return std::nullopt;
  const SiteShare& top = sites.front();
  const double share = top.share;
  const double branches = share_of_branches(sites);
  const bool stands_out = is_most(share, sites) && branches < kMajority;
  if (!stands_out && (1 - branches) * error <= std::max(far_off(precision), tolerance)) return std::nullopt;
  return Cause{.kind = classify({.underflows = top.underflows}),
               .origin = top.kernel,
               .amplified_at = top.kernel,
               .error = error,
               .evidence = "The gradient " + (parameter.empty() ? "" : "of " + parameter + ' ') + "is " +
                           percent(error) + " from the wide run's. " +
                           (stands_out ? "Rounding here has a share of " + percent(share) + " in that."
                                       : "The roundings of many calls add up to that; the largest share, " +
                                             percent(share) + ", arises here."),
               .reached = {"gradient"},
               .effect = error,
               .limit = tolerance};
}

void correct_origin(Cause& cause, std::span<const SiteShare> sites) {
  const SiteShare& top = sites.front();
  if (cause.kind == Kind::kRounding && !cause.is_own && !cause.decision && is_most(top.share, sites) &&
      top.kernel->label.stage == cause.origin->label.stage && !cause.origin->outer->is(Family::kCasts) &&
      top.kernel->label.place != cause.amplified_at->label.place)
    cause.origin = top.kernel;
}

std::string gain_of(const Cause& cause, std::span<const SiteShare> sites, double error) {
  const Place& place = *cause.origin->label.place;
  double share = 0;
  for (const SiteShare& site : sites) {
    const Place& each = *site.kernel->label.place;
    if (place.module.empty() ? &each == &place : each.module == place.module) share += site.share;
  }
  if (!is_most(share, sites)) return {};
  return (place.module.empty() ? "This line" : "The module " + place.module) + " has a share of " +
         percent(share) + " in the gradient's error of " + percent(error) +
         "; to gain that, keep its result wide until it has been used.";
}

}  // namespace freebench::rules
