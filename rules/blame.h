// Note [Blame by replay]
// Replay the step wide, and let only the kernels at some sites add the error that they made in the program:
// op(real inputs) - wide op(real inputs). With e the sink's real error and e' its error in that replay, those
// sites have the share <e', e> / |e|^2. Shares of disjoint sets add up, so one replay halves a set.
//
// The halves are equal by the trail's estimates, and not by their numbers of sites. Where the trail is right,
// the first replay confirms it; where it is wrong, the search takes longer and ends at the same site.
#pragma once

#include <functional>

#include "rules/trail.h"

namespace freebench::rules {

struct Blame {
  /// The smallest set that was found to have most of the error: a site, a line in many modules, or some
  /// lines.
  Sites sites;
  double share = 1;
  bool is_spread = true;  ///< over more than a few lines
  /// Of every site, largest first, from 0 to 1. What was measured of a set is divided by the estimates.
  std::vector<SiteShare> shares;
};

/// `share_of` makes one replay, and gives nothing if there is no time for it. `estimates` must not be empty.
Blame find_blame(std::vector<SiteShare> estimates,
                 const std::function<std::optional<double>(const Sites&)>& share_of);

}  // namespace freebench::rules
