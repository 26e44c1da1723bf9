// What a trace asks of the twins. See Note [Twins cross collectives].
#include "common/sketch.h"
#include "compare/measures.h"
#include "compare/precision.h"
#include "handlers/twin_check/error_states.h"
#include "handlers/twin_check/kernel_errors.h"
#include "handlers/twin_check/twin_check.h"

namespace freebench::handlers {
namespace {

constexpr const char* kNotCrossed = "values that went to other ranks";

at::Tensor in_float64(const at::Tensor& tensor) {
  return tensor.cpu().to(at::kDouble, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
}

std::uint64_t hashes_in(const at::Tensor& tensor) {
  const at::Tensor values = in_float64(tensor);
  return sum_of_hashes({values.const_data_ptr<double>(), static_cast<std::size_t>(values.numel())});
}

/// For as long as the result lives, in twins of which these are only a part.
std::vector<std::shared_ptr<void>> marked_as_in_transfer(perturb::Twins& twins,
                                                         std::span<const at::Tensor> parts) {
  std::vector<std::shared_ptr<void>> marks;
  for (const at::Tensor& each : parts) {
    perturb::Twin* twin = each.nbytes() < each.storage().nbytes() ? twins.peek(each) : nullptr;
    if (twin == nullptr) continue;
    twin->transfer =
        marks.emplace_back(twin->transfer.expired() ? std::make_shared<char>() : twin->transfer.lock());
  }
  return marks;
}

}  // namespace

intercept::TraceHost::Sent TwinCheck::twins_to_send(const intercept::Transfer& transfer,
                                                    std::vector<std::shared_ptr<rules::ErrorState>>& states) {
  intercept::TraceHost::Sent sent;
  sent.is_whole = attempt(context_.report, *transfer.op->name, [&] {
    shadow_.exclusively([&] {
      for (const at::Tensor& each : transfer.sent) {
        const perturb::TwinRef twin = shadow_.twins.find(each);
        sent.values.push_back(in_float64(twin ? twin->view_for(each) : each));
        if (twin) states.push_back(std::make_shared<rules::ErrorState>(*state_of(*twin)));
      }
    });
  });
  sent.has_twin = !states.empty();
  for (std::size_t i = sent.values.size(); i < transfer.sent.size(); ++i)
    sent.values.push_back(in_float64(transfer.sent[i]));
  return sent;
}

void TwinCheck::receive(const at::Tensor& real, const at::Tensor& values, const rules::Kernel& kernel,
                        std::span<const std::shared_ptr<rules::ErrorState>> states) {
  const at::ScalarType dtype = shadow_.wider(real.device(), real.scalar_type());
  const at::Tensor wide = values.view(real.sizes()).to(dtype).to(real.device());
  KernelErrors::Result result{{.measured = compare::measure(real, wide),
                               .own = &compare::precision_of(real.scalar_type()),
                               .shape = at::DimVector(real.sizes()),
                               .covers_storage = real.nbytes() >= real.storage().nbytes(),
                               .wide = &compare::precision_of(dtype)}};
  // Where a NaN began is for the rank that made it to say.
  const NonFinite& counts = result.measured->distance.non_finite;
  if (mismatches(counts) + counts.shared_nan > 0) return shadow_.twins.drop(real);
  const perturb::TwinRef twin = shadow_.twins.replace(real, wide, dtype);
  KernelErrors errors(pending_, /*keeps_lost_twins=*/false, kernel, {}, nullptr);
  for (const auto& each : states) errors.add({.state = each}, /*begins_argument=*/true);
  errors.begin(/*keep_inputs=*/false);
  KernelErrors::keep(errors.state_of(result).value_or(rules::ErrorState()), result, *state_of(*twin));
}

intercept::Collectives::OnArrival TwinCheck::cross(const intercept::Transfer& transfer, const Label& label) {
  const auto is_plain = [](const at::Tensor& each) {
    return each.is_floating_point() && !intercept::skip_reason(each);
  };
  const auto give_up = [&] { shadow_.exclusively([&] { accuracy_.is_lower_bound(kNotCrossed); }); };
  if (!std::ranges::all_of(transfer.sent, is_plain) || !std::ranges::all_of(transfer.received, is_plain)) {
    if (std::ranges::any_of(transfer.received, &at::Tensor::is_floating_point)) give_up();
    return nullptr;
  }
  std::vector<std::shared_ptr<rules::ErrorState>> states;
  std::function<intercept::TraceHost::Received()> wait;
  if (!attempt(context_.report, *label.op, [&] {
        wait = context_.trace_host->cross(transfer, context_.locator.step(), twins_to_send(transfer, states));
      })) {
    give_up();
    return nullptr;
  }
  std::vector<std::shared_ptr<void>> marks;
  shadow_.exclusively([&] { marks = marked_as_in_transfer(shadow_.twins, transfer.received); });
  return [this, label, wait = std::move(wait), states = std::move(states), marks = std::move(marks)](
             const intercept::Transfer& done, bool has_arrived) {
    const auto is_there = [](const at::Tensor& each) {
      return each.numel() > 0 && !intercept::skip_reason(each);
    };
    if (std::ranges::none_of(done.received, is_there)) return;
    // A device has the real results only once the host has waited for it.
    const at::Tensor& first = *std::ranges::find_if(done.received, is_there);
    if (has_arrived && !first.is_cpu()) first.as_strided({1}, {1}).cpu();
    const auto [values, is_whole] = has_arrived ? wait() : intercept::TraceHost::Received();
    shadow_.exclusively([&, &values = values, is_whole = is_whole] {
      if (!is_whole) accuracy_.is_lower_bound(kNotCrossed);
      for (std::int64_t offset = 0; const at::Tensor& each : done.received) {
        const std::int64_t start = std::exchange(offset, offset + each.numel());
        if (!is_there(each)) continue;
        if (!values.defined()) {
          shadow_.twins.drop(each);
          continue;
        }
        receive(each, values.slice(0, start, offset),
                {label, done.op, done.op, &compare::precision_of(each.scalar_type())}, states);
      }
    });
  };
}

void TwinCheck::note_data(const CheckedCall& checked) {
  if (checked.label.stage != Stage::kForward || intercept::running_node()) return;
  if (checked.op->is(Family::kReturnsMask)) note_draws(checked.results.at(1));
  if (!checked.op->is(Family::kLosses)) return;
  for (const intercept::Operand& each : checked.replay->operands()) {
    if (each.argument->name != "target" || shadow_.twins.peek(each.tensor) != nullptr) continue;
    const at::Tensor counted =
        each.tensor.is_floating_point() ? each.tensor : each.tensor.masked_select(each.tensor.ge(0));
    facts_.targets += hashes_in(counted);
    facts_.target_count += counted.numel();
  }
}

void TwinCheck::note_draws(const at::Tensor& drawn) {
  if (intercept::skip_reason(drawn) || !context_.locator.here()->is_in_module) return;
  facts_.draws += hashes_in(drawn.flatten().cpu().to(at::kDouble).cumsum(0));  // so that their order counts
}

void TwinCheck::trace_step() {
  intercept::StepFacts facts;
  shadow_.exclusively([&] {
    facts = std::exchange(facts_, {});
    accuracy_.describe(facts);
  });
  facts.step = context_.locator.step();
  const std::optional<double> error = context_.trace_host->end_step(facts, context_.output.folder());
  shadow_.exclusively([&] { accuracy_.take_error_of_job(error); });
}

}  // namespace freebench::handlers
