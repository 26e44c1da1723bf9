#include "rules/blame.h"

#include <algorithm>
#include <numeric>

#include "rules/thresholds.h"

namespace freebench::rules {
namespace {

using Members = std::vector<SiteShare>;
using Key = std::string (*)(const Place&);

std::string line_of(const Place& place) { return place.file + ':' + std::to_string(place.line); }
std::string module_of(const Place& place) { return place.module; }
std::string site_of(const Place& place) { return line_of(place) + ' ' + place.module; }

double estimate_of(const Members& members) {
  return std::accumulate(members.begin(), members.end(), 0.0,
                         [](double sum, const SiteShare& each) { return sum + each.share; });
}

Sites sites_of(const Members& members) {
  Sites sites;
  for (const SiteShare& each : members) sites.insert(each.kernel->label.place);
  return sites;
}

/// The likeliest first.
std::vector<Members> grouped(const Members& members, Key key) {
  std::map<std::string, Members> by_key;
  for (const SiteShare& each : members) by_key[key(*each.kernel->label.place)].push_back(each);
  std::vector<Members> groups;
  groups.reserve(by_key.size());
  for (auto& [name, group] : by_key) groups.push_back(std::move(group));
  std::ranges::sort(groups, std::greater(), estimate_of);
  return groups;
}

class Search {
 public:
  Search(Members all, const std::function<std::optional<double>(const Sites&)>& share_of)
      : suspects_(std::move(all)), share_of_(share_of) {}

  /// Returns whether one half has most of the error, and is all that is suspected now.
  bool halve(Key key) {
    const std::vector<Members> groups = grouped(suspects_, key);
    if (groups.size() < 2) return false;
    Members head;
    Members tail;
    const double half = estimate_of(suspects_) / 2;
    for (double taken = 0; const Members& group : groups) {
      Members& side = taken < half && &group != &groups.back() ? head : tail;
      side.insert(side.end(), group.begin(), group.end());
      taken += estimate_of(group);
    }
    const std::optional<double> measured = share_of_(sites_of(head));
    if (!measured) return false;
    const double of_head = std::clamp(*measured, 0.0, share_);
    const double of_tail = share_ - of_head;
    if (std::max(of_head, of_tail) <= kMajority) {
      undecided_ = {{head, of_head}, {tail, of_tail}};
      return false;
    }
    is_measured_ = of_head >= of_tail;
    settle(is_measured_ ? tail : head, std::min(of_head, of_tail));
    suspects_ = is_measured_ ? head : tail;
    share_ = std::max(of_head, of_tail);
    undecided_.clear();
    return true;
  }

  [[nodiscard]] const Members& suspects() const { return suspects_; }
  [[nodiscard]] bool has_few_lines() const {
    return static_cast<double>(grouped(suspects_, line_of).size()) < kFewLines;
  }

  Blame conclude() {
    // What is left by subtraction may also be an error that no replay makes.
    if (!is_measured_ && undecided_.empty() && has_few_lines())
      share_ = std::clamp(share_of_(sites_of(suspects_)).value_or(0), 0.0, share_);
    if (undecided_.empty()) settle(suspects_, share_);
    for (const auto& [members, share] : undecided_) settle(members, share);
    std::ranges::sort(settled_, std::greater(), &SiteShare::share);
    return {sites_of(suspects_), share_, !has_few_lines() || share_ <= kMajority, std::move(settled_)};
  }

 private:
  void settle(const Members& members, double share) {
    const double estimate = estimate_of(members);
    for (const SiteShare& each : members) settled_.push_back({each.kernel, share * each.share / estimate});
  }

  Members suspects_;
  double share_ = 1;
  bool is_measured_ = false;
  std::vector<std::pair<Members, double>> undecided_;  // the halves of the suspects
  std::vector<SiteShare> settled_;
  const std::function<std::optional<double>(const Sites&)>& share_of_;
};

}  // namespace

Blame find_blame(std::vector<SiteShare> estimates,
                 const std::function<std::optional<double>(const Sites&)>& share_of) {
  // A sixteenth of the weight is spread evenly, which bounds the replays that a wrong estimate costs.
  for (SiteShare& each : estimates) each.share += 1 / (16 * static_cast<double>(estimates.size()));
  const bool has_favourite = estimates.front().share > kMajority * estimate_of(estimates);
  Search search(std::move(estimates), share_of);
  if (has_favourite) search.halve(site_of);
  while (search.halve(line_of)) continue;
  if (search.has_few_lines()) {
    while (search.halve(module_of)) continue;
  }
  return search.conclude();
}

}  // namespace freebench::rules
