#include "session/reductions.h"

#include <cmath>

#include "compare/reduction.h"
#include "compare/tolerance.h"
#include "intercept/tensors.h"
#include "report/patterns.h"

namespace freebench {
namespace {

struct OwnShare {
  std::size_t index;  // among the results
  at::Tensor values;
  std::function<double()> error;
};

std::optional<Verdict> assess(const compare::ReductionLoss& loss, const compare::Precision& precision,
                              std::int64_t count, double came_in, std::optional<double> tolerance) {
  if (loss.overflowed > 0) {
    return Verdict{.kind = Kind::kOverflow,
                   .error = HUGE_VAL,
                   .evidence = std::to_string(std::llround(loss.overflowed)) + " of " +
                               std::to_string(count) +
                               " values are finite on this rank and infinite in the sum over the ranks."};
  }
  if (count < compare::kJump) return std::nullopt;  // a few values may be small, or cancel, by chance
  if (const double limit = tolerance.value_or(compare::kAbsorbedShare); loss.absorbed > limit) {
    return Verdict{.kind = Kind::kAbsorption,
                   .error = loss.absorbed,
                   .limit = limit,
                   .evidence = brief(100 * loss.absorbed) +
                               "% of what this rank adds lies below the last bit of the sum."};
  }
  const double error = came_in * loss.share_norm / loss.sum_norm;
  const double limit = tolerance.value_or(compare::default_tolerance(precision));
  if (!std::isfinite(error) || error <= std::max(limit, compare::kJump * came_in)) return std::nullopt;
  return Verdict{.kind = Kind::kCancellation,
                 .error = error,
                 .limit = limit,
                 .evidence = "The ranks' values cancel, which raises this rank's relative error from " +
                             brief(came_in) + " to " + brief(error) + " of the sum."};
}

void measure(Context& context, const ReductionJudge& judge, const Label& label,
             const intercept::Transfer& done, const OwnShare& share) {
  const at::Tensor& result = done.received[share.index];
  const auto loss = compare::reduction_loss(share.values, result, done.ranks, done.averages ? done.ranks : 1,
                                            context.agenda.readout());
  context.agenda.then(*label.op, [&context, &judge, label, loss, op = done.op, error = share.error,
                                  shape = result.sizes().vec(), count = result.numel(),
                                  &precision = compare::precision_of(result.scalar_type())] {
    std::optional<Verdict> verdict = assess(*loss, precision, count, error ? error() : 0,
                                            tolerance_for(context.options.tolerance, *label.op));
    if (!verdict) return;
    verdict->dtype = precision.name;
    verdict->shape = shape;
    judge.flag(label, *op, precision, *verdict);
  });
}

}  // namespace

Collectives::OnArrival watch_reduction(Context& context, const intercept::Transfer& transfer,
                                       const ReductionJudge& judge) {
  const auto is_narrow = [](const at::Tensor& each) {
    return c10::isReducedFloatingType(each.scalar_type()) && each.numel() > 0 && !intercept::obstacle(each);
  };
  if (!transfer.sums || transfer.ranks < 2 || !context.step_is_selected() ||
      std::ranges::none_of(transfer.received, is_narrow))
    return nullptr;
  Label label = context.label(*transfer.op);
  label.place = context.locator.here();
  if (!context.checks(label.stage) || context.excludes(label)) return nullptr;

  std::vector<OwnShare> shares;
  for (std::size_t i = 0; i < transfer.received.size(); ++i) {
    const at::Tensor own = is_narrow(transfer.received[i]) ? transfer.own_share(i) : at::Tensor();
    if (own.defined())
      shares.push_back(
          {.index = i, .values = own.clone(), .error = judge.error_of ? judge.error_of(own) : nullptr});
  }
  return [&context, &judge, label, shares](const intercept::Transfer& done, bool has_arrived) {
    for (const OwnShare& share : shares) {
      if (!has_arrived || intercept::obstacle(done.received[share.index])) continue;
      judge.exclusively([&] { measure(context, judge, label, done, share); });
    }
  };
}

}  // namespace freebench
