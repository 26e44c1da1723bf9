// Precision lost in a 16-bit sum over ranks. See Note [Collectives are only looked at].
#include "common/patterns.h"
#include "compare/measures.h"
#include "compare/precision.h"
#include "handlers/handler.h"
#include "intercept/tensors.h"
#include "rules/criteria.h"

namespace freebench::handlers {

intercept::Collectives::OnArrival Handler::check_sum(const intercept::Transfer& transfer,
                                                     c10::function_ref<std::optional<Label>()> select) {
  const auto is_narrow = [](const at::Tensor& each) {
    return c10::isReducedFloatingType(each.scalar_type()) && each.numel() > 0 &&
           !intercept::skip_reason(each);
  };
  if (!transfer.sums || transfer.ranks < 2 || std::ranges::none_of(transfer.received, is_narrow))
    return nullptr;
  const std::optional<Label> selected = select();
  if (!selected) return nullptr;

  struct OwnShare {
    std::size_t index;  // among the results
    at::Tensor values;
    compare::Lazy<double> error;
  };
  std::vector<OwnShare> shares;
  for (std::size_t i = 0; i < transfer.received.size(); ++i) {
    const at::Tensor own = is_narrow(transfer.received[i]) ? transfer.own_share(i) : at::Tensor();
    if (own.defined()) shares.push_back({.index = i, .values = own.clone(), .error = error_of(own)});
  }
  const auto judge = [this, label = *selected](const intercept::Transfer& done, const OwnShare& share) {
    const at::Tensor& result = done.received[share.index];
    const auto loss = compare::reduction_loss(share.values, result, done.ranks,
                                              done.averages ? done.ranks : 1, context_.queue.readout());
    context_.queue.then(
        *label.op, [this, label, loss, op = done.op, error = share.error, shape = result.sizes().vec(),
                    count = result.numel(), &precision = compare::precision_of(result.scalar_type())] {
          ReportBuilder& report = context_.report;
          report.add_scalar(label.step, "collectives/absorbed_share", loss->absorbed);
          report.add_scalar(label.step, "collectives/overflowed_values", loss->overflowed);
          if (loss->sum_norm > 0)
            report.add_scalar(label.step, "collectives/cancellation", loss->share_norm / loss->sum_norm);
          std::optional<Verdict> verdict = rules::assess_reduction(
              *loss, precision, count, *error, tolerance_for(context_.options.tolerance, *label.op));
          if (!verdict) return;
          verdict->dtype = precision.name;
          verdict->shape = shape;
          flag(label, *op, precision, *verdict);
        });
  };
  return [this, judge, shares](const intercept::Transfer& done, bool has_arrived) {
    for (const OwnShare& share : shares) {
      if (has_arrived && !intercept::skip_reason(done.received[share.index]))
        exclusively([&] { judge(done, share); });
    }
  };
}

}  // namespace freebench::handlers
