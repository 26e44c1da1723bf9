#include "rules/long_sums.h"

#include <algorithm>

#include "common/text.h"
#include "rules/kinds.h"
#include "rules/thresholds.h"

namespace freebench::rules {

std::optional<Cause> diagnose_long_sum(const SinkError& gradient) {
  const std::array worst{Source{std::ranges::max_element(gradient.ends, {}, &Source::weight)->link}};
  const Link& last = *worst[0].link;
  const Kernel& kernel = *last.kernel;
  if (!kernel.op->is(Family::kAdds) || !kernel.op->writes || gradient.error > gradient.tolerance())
    return std::nullopt;
  const Trail trail(worst);
  const std::optional<Route> route = trail.route_from({kernel.label.place});
  const int passes = route ? route->turns + 1 : 0;
  if (gradient.error * passes <= 1) return std::nullopt;
  const SiteShare most = Trail(gradient.ends).sites().front();
  if (most.kernel->label.place != kernel.label.place || most.share <= kMajority) return std::nullopt;
  return Cause{.kind = classify({.loses_increments = true}),
               .origin = last.kernel,
               .amplified_at = last.kernel,
               .error = gradient.error,
               .shape = {last.shape.begin(), last.shape.end()},
               .evidence = "The gradients of " + std::to_string(passes) +
                           " backward passes are added up in " + std::string(kernel.precision->name) +
                           ". That puts their sum " + relative_size(gradient.error) + " off, as if " +
                           brief(gradient.error * passes) + " passes were lost.",
               .advice = "Add each pass's gradient to a float32 total, and clear `.grad` in between.",
               .reached = {name_of(Reach::kGradient)},
               .effect = gradient.error,
               .limit = 1.0 / passes};
}

}  // namespace freebench::rules
