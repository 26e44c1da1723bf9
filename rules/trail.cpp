#include "rules/trail.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <unordered_map>

#include "rules/thresholds.h"

namespace freebench::rules {
namespace {

/// A mask's own rounding may hide the rest entirely, and the way to that must stay open.
constexpr double kNearlyAll = 1 - 1e-12;

/// Whether its own error says how much of its whole error it has added. A compiled result replaces the error
/// of the eager one.
bool is_rounding_alone(const Link& link) {
  return !link.sources.empty() && !link.quantizer && !link.is_moved_by_noise && link.distance.error > 0 &&
         mismatches(link.distance.non_finite) == 0 && !link.kernel->op->is(Family::kCompiledResult);
}

}  // namespace

double Trail::Stop::gain() const {
  return link->came_in > 0 ? link->error * std::sqrt(1 - own) / link->came_in : 0;
}

Trail::Trail(std::span<const Source> ends, OwnErrors measured) : measured_(std::move(measured)) {
  std::unordered_map<const Link*, std::size_t> index;
  const auto add = [&](const Source& source) {
    if (index.try_emplace(source.link.get()).second) stops_.push_back({.link = source.link.get()});
  };
  std::ranges::for_each(ends, add);
  for (std::size_t next = 0; next < stops_.size();) std::ranges::for_each(stops_[next++].link->sources, add);
  std::ranges::sort(stops_, std::greater(), [](const Stop& each) { return each.link->order; });
  for (std::size_t i = 0; i < stops_.size(); ++i) index[stops_[i].link] = i;

  for (const Source& end : ends) {
    Stop& stop = stops_[index[end.link.get()]];
    stop.boosted = stop.flow += end.weight;
  }
  for (Stop& stop : stops_) {
    const Link& link = *stop.link;
    stop.own = link.own;
    stop.own_error = link.own_error ? &*link.own_error : nullptr;
    if (const auto found = measured_.find({link.kernel->position, link.result}); found != measured_.end()) {
      stop.own_error = &found->second;
      if (is_rounding_alone(link))
        stop.own = std::min(std::pow(found->second.error / link.distance.error, 2), kNearlyAll);
      if (link.is_choice && found->second.error > 0) stop.own = 1;
    }
    const double boost = stop.flow > 0 ? stop.boosted / stop.flow : 1;
    stop.own = std::max(stop.own, std::min(stop.own * boost, 1 - kNextToNothing));
    for (const Source& source : link.sources) {
      Stop& next = stops_[stop.sources.emplace_back(index[source.link.get()])];
      const double flow = stop.flow * (1 - stop.own) * source.weight;
      next.flow += flow;
      next.boosted += flow * std::max(boost, link.common);
    }
  }
}

std::vector<SiteShare> Trail::sites() const {
  std::vector<SiteShare> sites;
  std::unordered_map<const Place*, std::pair<std::size_t, double>>
      known;  // with the most that one link added
  for (const Stop& stop : stops_ | std::views::reverse) {
    const auto [entry, is_new] = known.try_emplace(stop.link->kernel->label.place, sites.size(), -1);
    auto& [index, most] = entry->second;
    SiteShare& site = is_new ? sites.emplace_back() : sites[index];
    const double share = stop.flow * stop.own;
    site.share += share;
    if (share > most) std::tie(site.kernel, most) = std::tie(stop.link->kernel, share);
  }
  std::ranges::sort(sites, std::greater(), &SiteShare::share);
  return sites;
}

double Trail::share_from_residuals() const {
  std::vector<double> passed(stops_.size());  // the part of each one's flow that has passed one already
  double share = 0;
  for (std::size_t i = 0; i < stops_.size(); ++i) {
    const Stop& stop = stops_[i];
    if (stop.link->residual && stop.link->residual->is_only_measured()) {
      share += stop.flow - passed[i];
      passed[i] = stop.flow;
    }
    for (std::size_t source = 0; source < stop.sources.size(); ++source)
      passed[stop.sources[source]] += passed[i] * (1 - stop.own) * stop.link->sources[source].weight;
  }
  return share;
}

std::vector<double> Trail::passing_from_origin(Route& route) const {
  // The part of each link's error that came in from the origin's site, and the part that is from there at
  // all.
  const Kernel& first = *route.origin->kernel;
  std::vector<double> came_in(stops_.size());
  std::vector<double> from_site(stops_.size());
  double total = 0;
  for (std::size_t i = stops_.size(); i-- > 0;) {
    const Stop& stop = stops_[i];
    for (std::size_t source = 0; source < stop.sources.size(); ++source)
      came_in[i] += (1 - stop.own) * stop.link->sources[source].weight * from_site[stop.sources[source]];
    const Kernel& kernel = *stop.link->kernel;
    const bool is_at_site = kernel.label.place == first.label.place;
    from_site[i] = came_in[i] + (is_at_site ? stop.own : 0);
    total += is_at_site ? stop.flow * stop.own : 0;
    if (is_at_site && kernel.op == first.op && kernel.label.stage == first.label.stage &&
        (came_in[i] > 0 || route.turns == 0)) {
      ++route.turns;
      route.last_turn = stop.link;
    }
  }

  for (std::size_t i = 0; i < stops_.size(); ++i) came_in[i] = stops_[i].flow * came_in[i] / total;
  return came_in;
}

void Trail::find_magnifier(Route& route, std::span<const double> passing) const {
  double strongest = 0;
  double most_flipped = kMajority;
  for (std::size_t i = 0; i < stops_.size(); ++i) {
    const Stop& stop = stops_[i];
    if (stop.link->is_choice && passing[i] > most_flipped)
      std::tie(route.decision, most_flipped) = std::pair(stop.link, passing[i]);
    if (const double strength = passing[i] * std::log(stop.gain() / kMagnified);
        strength > strongest && stop.link->distance.count > 0)
      std::tie(route.magnifier, strongest) = std::pair(stop.link, strength);
  }
  for (std::size_t i = 0; i < stops_.size() && route.decision != nullptr && strongest == 0; ++i) {
    // Flips show in the first values that are picked by them.
    if (stops_[i].link->order > route.decision->order && stops_[i].link->distance.count > 0 &&
        passing[i] > kMajority)
      route.magnifier = stops_[i].link;
  }
  double most_cancelled = kMagnified;
  for (std::size_t i = 0; i < stops_.size() && route.magnifier != nullptr; ++i) {
    const Stop& stop = stops_[i];
    const bool is_difference = stop.link->cancels && stop.link->kernel->op->is(Family::kAdds);
    if (is_difference && stop.link->order < route.magnifier->order && passing[i] > kMajority &&
        stop.gain() > most_cancelled)
      std::tie(route.cancellation, most_cancelled) = std::pair(stop.link, stop.gain());
  }
}

std::optional<Route> Trail::route_from(const Sites& sites) const {
  Route route;
  const Stop* origin = nullptr;
  for (const Stop& stop : stops_) {
    if (!sites.contains(stop.link->kernel->label.place)) continue;
    if (origin == nullptr || stop.flow * stop.own >= origin->flow * origin->own) origin = &stop;
    if (stop.link->cause) route.causes.push_back(stop.link->cause);
  }
  if (origin == nullptr) return std::nullopt;
  route.origin = origin->link;
  if (origin->own_error != nullptr) route.own_error = *origin->own_error;
  if (origin->link->sources.empty() && !origin->link->is_choice) route.own_error = origin->link->distance;

  const std::vector<double> passing = passing_from_origin(route);
  find_magnifier(route, passing);
  const Link* last = route.magnifier != nullptr ? route.magnifier : route.origin;
  if (route.decision != nullptr && route.decision->order > last->order) last = route.decision;
  route.between = {route.origin->kernel->label.place, last->kernel->label.place};
  for (std::size_t i = 0; i < stops_.size(); ++i) {
    if (stops_[i].link->order < last->order && passing[i] > kNextToNothing)
      route.between.insert(stops_[i].link->kernel->label.place);
  }
  return route;
}

std::optional<Route> Trail::likeliest_route() const {
  if (stops_.empty()) return std::nullopt;
  return route_from({sites().front().kernel->label.place});
}

}  // namespace freebench::rules
