#include "handlers/judge/culprits.h"

#include "common/text.h"
#include "handlers/judge/repair.h"
#include "rules/culprit.h"
#include "rules/quantization.h"
#include "rules/tolerance.h"

namespace freebench::handlers {
namespace {

std::string beside_floor(const Sink& sink) {
  const std::optional<double> floor = sink.relative_floor();
  if (!floor) return {};
  const std::string what = sink.reach != rules::Reach::kGradient ? "The result"
                           : sink.parameter.empty()              ? "The gradient"
                                                                 : "The gradient of " + sink.parameter;
  return ' ' + what + " is " + relative_size(sink.distance / sink.norm) +
         " off, where rounding the inputs alone would give " + relative_size(*floor) + '.';
}

std::string extent_of(const Inquiry::Blamed& blamed, const Place& place) {
  if (!blamed.is_confirmed) return " No replay has confirmed the line.";
  if (blamed.is_spread) return " The roundings of many lines add up, and this one seems to add the most.";
  const auto modules = std::ranges::count_if(
      blamed.sites, [&](const Place* each) { return each->line == place.line && each->file == place.file; });
  return modules > 1 ? " The same line adds to it in " + std::to_string(modules - 1) + " more modules." : "";
}

/// The route's lines, in every module that has one of the sites.
rules::Sites sites_to_repair(const Inquiry::Blamed& blamed, const rules::Route& route) {
  rules::Sites sites = route.between;
  if (blamed.is_spread) return sites;
  sites.insert(blamed.sites.begin(), blamed.sites.end());
  std::set<std::string> modules;
  std::set<std::pair<std::string, int>> lines;
  for (const Place* each : sites) {
    modules.insert(each->module);
    lines.emplace(each->file, each->line);
  }
  for (const rules::SiteShare& each : blamed.shares) {
    const Place* place = each.kernel->label.place;
    if (modules.contains(place->module) && lines.contains({place->file, place->line})) sites.insert(place);
  }
  return sites;
}

/// Whether a replay blames it for an error that began before it: it has made a number of an overflow, or it
/// is a compiled result whose graph is as wrong when run eagerly.
bool hands_on(const rules::Link& link) {
  const auto has_overflowed = [](const rules::Source& each) {
    return mismatches(each.link->distance.non_finite) > 0;
  };
  return (!link.cause && std::ranges::any_of(link.sources, has_overflowed)) ||
         (link.kernel->op->is(Family::kCompiledResult) && link.own < rules::kMajority);
}

bool has_quantizer(const Sink& sink) {
  return std::ranges::any_of(sink.ends,
                             [](const rules::Source& end) { return end.link->worst_quantizer != nullptr; });
}

void reach(rules::Cause& cause, const Sink& sink, bool is_minor) {
  const bool is_worst =
      cause.reached.empty() || std::pair(!is_minor, sink.error) > std::pair(!cause.is_minor, cause.effect);
  cause.reached.insert(name_of(sink.reach));
  if (is_worst)
    std::tie(cause.effect, cause.limit, cause.is_minor) = std::tuple(sink.error, sink.tolerance(), is_minor);
}

}  // namespace

Culprits::Ref Culprits::recognise(const Sink& sink) const {
  if (known_.empty()) return nullptr;
  std::map<Ref, double> shares;
  for (const rules::SiteShare& site : rules::Trail(sink.ends).sites()) {
    if (const auto found = known_.find(signature_of(*site.kernel)); found != known_.end())
      shares[found->second] += site.share;
  }
  const auto most = std::ranges::max_element(shares, {}, &decltype(shares)::value_type::second);
  return most != shares.end() && most->second > 1 / rules::kAboveFloor ? most->first : nullptr;
}

Culprits::Ref Culprits::find(Inquiry& inquiry, const Sink& sink, const Inquiry::Blamed& blamed) {
  const rules::Trail trail(sink.ends, blamed.own_errors);
  const bool is_narrowed = blamed.is_confirmed && !blamed.is_spread;
  std::optional<rules::Route> route = is_narrowed ? trail.route_from(blamed.sites) : std::nullopt;
  if (route && hands_on(*route->origin))
    route = trail.route_from({rules::Trail(route->origin->sources).sites().front().kernel->label.place});
  const bool is_on_trail = route || !is_narrowed;
  if (!route) route = trail.likeliest_route();
  if (!route) return nullptr;
  if (const auto found = known_.find(signature_of(*route->origin->kernel));
      found != known_.end() && is_on_trail)
    return found->second;

  auto culprit = std::make_shared<Culprit>();
  rules::Cause& cause = culprit->cause =
      route->origin->cause ? *route->origin->cause : rules::culprit_on(*route);
  if (!is_on_trail) cause = rules::rounding_in(blamed.shares.front().kernel);
  culprit->sites = is_narrowed ? blamed.sites : rules::Sites{route->origin->kernel->label.place};
  if (has_quantizer(sink)) rules::blame_scale(cause);
  cause.evidence += extent_of(blamed, *route->origin->kernel->label.place) +
                    (blamed.is_confirmed ? beside_floor(sink) : "");
  cause.is_unexplained = !blamed.is_confirmed;
  cause.reached.clear();
  cause.non_finite.reset();
  if (!blamed.is_confirmed) return culprit;

  try_repair(inquiry, sink, sites_to_repair(blamed, *route), cause);
  // An error that matters only after later calls have raised it would not show in a reproducer.
  if (cause.is_own && !cause.snapshot && !cause.origin->op->is(Family::kOpaque) &&
      cause.error > rules::default_tolerance(*cause.origin->precision)) {
    if (const auto call = inquiry.call_of(*cause.origin); call && !call->operands().empty())
      cause.snapshot = context_.reproducers.record(cause.origin->label, *call);
  }
  known_[signature_of(*route->origin->kernel)] = culprit;
  for (const rules::SiteShare& each : blamed.shares) {
    if (is_narrowed && blamed.sites.contains(each.kernel->label.place) && each.share > rules::kNextToNothing)
      known_.try_emplace(signature_of(*each.kernel), culprit);
  }
  return culprit;
}

void Culprits::charge(Culprit& culprit, const Sink& sink, bool is_minor) {
  // An overflow that later calls made finite again has a cause of its own in each step.
  const bool overflows = std::isinf(culprit.cause.error);
  if (const auto route = overflows ? rules::Trail(sink.ends).route_from(culprit.sites) : std::nullopt;
      route && !route->causes.empty()) {
    for (const std::shared_ptr<rules::Cause>& cause : route->causes) {
      if (has_quantizer(sink)) rules::blame_scale(*cause);
      std::tie(cause->advice, cause->gain_of_repair) =
          std::tie(culprit.cause.advice, culprit.cause.gain_of_repair);
      reach(*cause, sink, is_minor);
    }
  } else {
    std::shared_ptr<rules::Cause> cause = culprit.of_this_step.lock();
    if (!cause) culprit.of_this_step = cause = pending_.add(culprit.cause);
    reach(*cause, sink, is_minor);
  }
  culprit.cause.snapshot.reset();
  culprit.cause.explain = nullptr;
}

void Culprits::note(const Sink& sink, const char* excuse) {
  const rules::Trail trail(sink.ends);
  const std::optional<rules::Route> route = trail.likeliest_route();
  if (!route || route->origin->cause) return;
  rules::Cause cause = rules::culprit_on(*route);
  cause.evidence += beside_floor(sink);
  cause.excuse = excuse;
  reach(cause, sink, /*is_minor=*/false);
  pending_.add(std::move(cause));
}

void Culprits::confirm(Inquiry& inquiry, const Sink& sink) {
  rules::Cause& cause = *sink.non_finite;
  if (sink.parts.empty() || !confirmed_.insert(signature_of(*cause.origin)).second) return;
  rules::Sites sites{cause.origin->label.place, cause.amplified_at->label.place};
  // A value that has overflowed stays wide until it has been used.
  const rules::Trail trail(sink.ends);
  if (const auto route = trail.route_from(sites)) sites.insert(route->between.begin(), route->between.end());
  try_repair(inquiry, sink, sites, cause);
}

}  // namespace freebench::handlers
