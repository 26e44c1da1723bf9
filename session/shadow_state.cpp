#include "session/shadow_state.h"

#include <limits>

namespace freebench {
namespace {

std::function<double()> error_of(ShadowState& state, const at::Tensor& tensor) {
  std::shared_ptr<const shadow::Trace> trace;
  state.aside([&] {
    if (const shadow::TwinRef twin = state.shadow.twins.find(tensor)) trace = twin->trace;
  });
  return [trace] { return trace && !trace->is_noise && trace->norm > 0 ? trace->absolute / trace->norm : 0; };
}

Collectives::OnArrival depart(ShadowState& state, const intercept::Transfer& transfer) {
  Collectives::OnArrival on_arrival = watch_reduction(state.context, transfer, state.judge);
  state.aside(
      [&] { state.shadow.transfer(transfer.sent, transfer.received, transfer.sums && state.in_backward); });
  return on_arrival;
}

}  // namespace

ShadowState::ShadowState(Context& shared)
    : context(shared),
      shadow(context.options, context.ledger, context.agenda, context.reproducers,
             [this](const Place& line, const std::string& module) {
               return context.locator.within(line, module);
             }),
      slopes(context, probes_per_step(),
             [this](shadow::Cause cause) { aside([&] { shadow.tape.add(std::move(cause)); }); }),
      judge{.error_of = [this](const at::Tensor& tensor) { return error_of(*this, tensor); },
            .exclusively = [this](const auto& work) { aside(work); },
            .flag = [this](const auto&... finding) { shadow.tape.add_verdict(finding...); }},
      collectives(context.ledger,
                  [this](const intercept::Transfer& transfer) { return depart(*this, transfer); }) {
  shadow.sampler.allow(probes_per_step());
}

std::int64_t ShadowState::probes_per_step() const {
  return context.options.budget.value > 0 ? 2 : std::numeric_limits<std::int64_t>::max();
}

}  // namespace freebench
