#include "handlers/twin_check/function_check.h"

#include <c10/util/accumulate.h>

#include "common/patterns.h"
#include "compare/device/traits.h"
#include "compare/precision.h"
#include "intercept/tensors.h"

namespace freebench::handlers {
namespace {

bool is_measurable(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_floating_point() || tensor.numel() == 0) return false;
  if (const std::optional<Skip> reason = intercept::skip_reason(tensor)) throw Skipped{*reason};
  if (compare::widest_dtype(tensor.device()) != at::kDouble) throw Skipped{Skip::kNoKernel};
  return true;
}

/// Finite differences run in float64, for which a custom operator may give garbage although its twin is
/// right.
void require_float64_kernel(const perturb::CheckedCall& checked) {
  const Operator& op = checked.replay->op();
  if (!op.custom || op.writes || op.is(Family::kOpaque)) return;
  std::vector<at::Tensor> wide;
  for (const intercept::Operand& each : checked.replay->operands())
    wide.push_back(intercept::is_floating(each.tensor) ? each.tensor.to(at::kDouble) : each.tensor);
  std::ignore = checked.replay->run(wide, {.widen_to = at::kDouble, .results = checked.results});
}

}  // namespace

FunctionCheck::FunctionCheck(Context& context, perturb::Shadow& shadow, Flag flag, Label label,
                             const Operator& op, const Function& function)
    : context_(context),
      shadow_(shadow),
      flag_(std::move(flag)),
      label_(std::move(label)),
      op_(op),
      names_(function.input_names),
      needs_gradient_(function.needs_gradient),
      has_own_buffer_(function.has_own_buffer),
      is_within_custom_call_(function.is_within_custom_call) {
  for (const at::Tensor& input : function.inputs) call_.inputs.push_back(pin(input));
}

void FunctionCheck::check_operand(const at::Tensor& tensor) {
  if (!tape_.holds(tensor) && shadow_.empty_tensors.was_filled_unseen(tensor))
    throw Skipped{Skip::kNotFollowed};
  precision_ = coarser(precision_, compare::find_precision(tensor.scalar_type()));
}

grad::Access FunctionCheck::pin(const at::Tensor& given) {
  if (given.defined() && given.is_conj()) throw Skipped{Skip::kComplex};
  const at::Tensor tensor = given.defined() && given.is_complex() ? intercept::plain_values(given) : given;
  if (!is_measurable(tensor)) return {};
  check_operand(tensor);
  return tape_.pin(tensor, shadow_);
}

void FunctionCheck::guarded(Progress expected, c10::function_ref<void()> work) {
  if (stage_ != expected) return;
  const bool is_sound = attempt(context_.report, *label_.op, [&] {
    shadow_.exclusively([&] {
      if (stage_ == expected) work();
    });
  });
  if (!is_sound) stage_ = Progress::kEnded;
}

void FunctionCheck::record(c10::function_ref<void(grad::Tape&)> work) {
  if (stage_ != Progress::kForward || thread_ != std::this_thread::get_id()) return;
  if (!attempt(context_.report, *label_.op, [&] { work(tape_); })) stage_ = Progress::kEnded;
}

void FunctionCheck::will_run(const perturb::CheckedCall& checked, const perturb::TwinRun& run) {
  record([&](grad::Tape& tape) {
    check_operands(*checked.replay);
    tape.will_run(checked, run);
  });
}

void FunctionCheck::check_operands(const intercept::Replay& replay) {
  for (std::size_t i = 0; i < replay.operands().size(); ++i) {
    if (intercept::is_floating(replay.whole(i)) &&
        replay.operands()[i].argument->use != Argument::Use::kOut && is_measurable(replay.whole(i)))
      check_operand(replay.whole(i));
  }
}

void FunctionCheck::ran(const perturb::CheckedCall& checked, const perturb::TwinRun& run) {
  const auto is_integer = [](const at::Tensor& each) {
    return each.defined() && c10::isIntegralType(each.scalar_type(), /*includeBool=*/false);
  };
  record([&](grad::Tape& tape) {
    if (checked.op->custom) check_operands(*checked.replay);  // the tape may have begun within its call
    tape.ran(checked, run);
    if (checked.replay->widens_on_host() || !shadow_.memory.may_keep(tape.bytes(), checked.replay->device()))
      throw Skipped{Skip::kMemoryLimit};
    require_float64_kernel(checked);
    has_steps_ = has_steps_ || checked.op->is(Family::kRounds) ||
                 (checked.op->is(Family::kCasts) && std::ranges::any_of(checked.results, is_integer));
  });
  // A backward may add a gradient to a buffer of its own, such as Megatron's main_grad, and return none.
  for (const perturb::ResultPair& pair : checked.pairs) {
    if (stage_ == Progress::kBackward && pair.written && pair.twin && pair.twin->is_state)
      updated_sizes_.push_back(pair.actual.numel());
  }
}

void FunctionCheck::lost_track() {
  if (stage_ != Progress::kBackward &&
      (stage_ != Progress::kForward || thread_ != std::this_thread::get_id()))
    return;
  stage_ = Progress::kEnded;
  context_.report.skipped(Skip::kNotFollowed);
}

void FunctionCheck::take_outputs() {
  const Precision* of_operands = precision_;
  for (const at::Tensor& output : std::exchange(outputs_, {})) call_.outputs.push_back(pin(output));
  precision_ = of_operands;
  stage_ = Progress::kWaiting;
}

void FunctionCheck::forward_ended(std::span<const at::Tensor> outputs) {
  guarded(Progress::kForward, [&] {
    if (outputs.empty()) throw Skipped{Skip::kRaised};
    for (const at::Tensor& each : outputs) outputs_.push_back(each.defined() ? each.tensor_data() : each);
    if (!is_within_custom_call_) take_outputs();
  });
}

void FunctionCheck::custom_call_ended() {
  if (is_within_custom_call_ && !outputs_.empty() && thread_ == std::this_thread::get_id())
    guarded(Progress::kForward, [&] { take_outputs(); });
}

at::Tensor FunctionCheck::wide_value(const at::Tensor& given) {
  const at::Tensor tensor = intercept::plain_values(given);
  if (!is_measurable(tensor)) return {};
  const perturb::TwinRef twin = shadow_.twins.find(tensor);
  call_.roundoff = std::max(
      call_.roundoff, compare::precision_of(shadow_.wider(tensor.device(), tensor.scalar_type())).roundoff);
  const at::Tensor wide = (twin ? twin->view_for(tensor, tensor.device()) : tensor)
                              .to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
  return intercept::plain_values(intercept::Appearance(given).given_to(wide).resolve_conj().resolve_neg());
}

void FunctionCheck::backward_begins(std::span<const at::Tensor> cotangents) {
  guarded(Progress::kWaiting, [&] {
    for (const at::Tensor& each : cotangents) call_.cotangents.push_back(wide_value(each));
    stage_ = Progress::kBackward;
  });
}

void FunctionCheck::judge() {
  if (precision_ == nullptr) throw Skipped{Skip::kNotFollowed};
  const Precision& precision = *precision_;
  std::optional<Verdict> worst;
  for (std::size_t i = 0; i < call_.inputs.size(); ++i) {
    const auto& input = call_.inputs[i];
    if (!input.buffer || !needs_gradient_[i] || std::ranges::count(went_elsewhere_, i) > 0) continue;
    for (std::size_t other = 0; other < call_.inputs.size(); ++other) {  // such as x.detach()
      if (call_.inputs[other].buffer == input.buffer && !needs_gradient_[other])
        throw Skipped{Skip::kNotSmooth};
    }
    rules::DirectionalDerivatives derivatives = grad::derivatives_of(tape_, call_, i);
    derivatives.has_steps = has_steps_;
    derivatives.argument = names_[i];
    if (!std::isfinite(derivatives.uncertainty)) throw Skipped{Skip::kNotSmooth};
    std::optional<Verdict> verdict = rules::assess_derivatives(
        derivatives, precision, tolerance_for(context_.options.tolerance, *label_.op));
    if (!verdict || (worst && std::pair(worst->excuse.empty(), worst->error) >=
                                  std::pair(verdict->excuse.empty(), verdict->error)))
      continue;
    verdict->shape.assign(input.sizes.begin(), input.sizes.end());
    worst = std::move(verdict);
  }
  context_.report.called(label_);
  context_.report.checked(
      label_, {.error = worst ? worst->error : 0, .dtype = precision.name, .roundoff = precision.roundoff});
  if (worst) flag_(label_, op_, precision, *worst);
}

void FunctionCheck::backward_ended(std::span<const at::Tensor> gradients) {
  guarded(Progress::kBackward, [&] {
    if (gradients.size() != call_.inputs.size()) throw Skipped{Skip::kOtherShape};
    for (const at::Tensor& each : gradients) call_.gradients.push_back(wide_value(each));
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      const auto& input = call_.inputs[i];
      const bool was_computed = gradients[i].defined() && shadow_.twins.peek(gradients[i]) != nullptr;
      if (!input.buffer || was_computed) continue;
      const bool was_added = std::ranges::count(updated_sizes_, c10::multiply_integers(input.sizes)) > 0;
      if (was_added || has_own_buffer_[i]) went_elsewhere_.push_back(i);
      if (!was_added && has_own_buffer_[i]) shadow_.observer->on_gap(perturb::Gap::kWrittenUnseen);
    }
    judge();
    stage_ = Progress::kEnded;
    end();
  });
}

void FunctionCheck::end() {
  if (stage_.exchange(Progress::kEnded) != Progress::kEnded) context_.report.skipped(Skip::kNoBackward);
  tape_ = grad::Tape(grad::Tape::Use::kFunction);
  call_ = {};
}

}  // namespace freebench::handlers
