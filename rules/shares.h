// Each site's share of a step's error. See Note [Error shares].
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "rules/error_state.h"
#include "rules/thresholds.h"

namespace freebench::rules {

/// Whether, in backward, the kernel follows a choice that forward made, such as the side of a ReLU.
inline bool follows_branch(const Kernel& kernel, bool has_own_choices) {
  return kernel.label.stage == Stage::kBackward && (has_own_choices || kernel.op->is(Family::kBranches));
}

struct SiteShare {
  KernelRef kernel;  ///< the one that added the most
  double share = 0;  ///< of forward and backward together
  double of_branches =
      0;  ///< beside that, from branches that fell the other way: widening it cannot mend those
  bool underflows = false;  ///< most results of `kernel` lie below the normal range
};

class ShareSums {
 public:
  void add(const Kernel& kernel, bool has_own_choices, bool underflows, double share);
  /// Largest first, and equal ones in the order in which they were added.
  [[nodiscard]] std::vector<SiteShare> sorted() const;

 private:
  struct Sum {
    SiteShare site;
    double largest = 0;
    std::size_t order = 0;
  };
  std::map<std::pair<const Place*, const std::string*>, Sum> sums_;
};

/// Whether a share is most of the error. Where large shares undo each other, the largest is so by chance, and
/// widening its site would only draw the others anew. So it must be most of them all, counted without their
/// signs.
bool is_most(double share, const auto& sites) {
  double gross = 0;
  for (const auto& site : sites) gross += std::abs(site.share);
  return share > kMajority * std::max(gross, 1.0);
}

double share_of_branches(std::span<const SiteShare> sites);

/// The cause of a gradient error that no jump explains, if a repair would matter: one site has most of an
/// error beyond `tolerance`, or the gradient is far off even without its branches. The gradient is that of
/// `parameter`, if one is named.
std::optional<Cause> diagnose_shares(std::span<const SiteShare> sites, double error, double tolerance,
                                     const Precision& precision, const std::string& parameter = {});

/// A jump shows where a rounding was magnified, and only suggests which one it was. If one site has most of
/// the error, that is the origin; unless it is the magnifier, whose share holds its nonlinearity.
void correct_origin(Cause& cause, std::span<const SiteShare> sites);

/// A sentence on what repairing the cause would gain. Empty unless its sites have most of the error.
std::string gain_of(const Cause& cause, std::span<const SiteShare> sites, double error);

}  // namespace freebench::rules
