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
      is_within_custom_call_(function.is_within_custom_call),
      tape_(std::make_unique<grad::ForwardTape>(shadow)) {
  for (const at::Tensor& input : function.inputs) {
    call_.inputs.push_back(is_measurable(input) ? std::optional(tape_->view_of(input)) : std::nullopt);
    if (call_.inputs.back())
      tape_->precision = coarser(tape_->precision, compare::find_precision(input.scalar_type()));
  }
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

void FunctionCheck::record(c10::function_ref<void(grad::ForwardTape&)> work) {
  if (stage_ != Progress::kForward || thread_ != std::this_thread::get_id() || !tape_ || !tape_->is_whole)
    return;
  if (!attempt(context_.report, *label_.op, [&] { work(*tape_); })) stage_ = Progress::kEnded;
}

void FunctionCheck::ran(const perturb::CheckedCall& checked) {
  record([&](grad::ForwardTape& tape) { tape.ran(*checked.replay, checked.results); });
  // A backward may add a gradient to a buffer of its own, such as Megatron's main_grad, and return none.
  for (const perturb::ResultPair& pair : checked.pairs) {
    if (stage_ == Progress::kBackward && pair.written && pair.twin && pair.twin->is_state)
      updated_sizes_.push_back(pair.actual.numel());
  }
}

void FunctionCheck::lost_track() {
  if (stage_ == Progress::kBackward ||
      (stage_ == Progress::kForward && thread_ == std::this_thread::get_id()))
    tape_->is_whole = false;
}

void FunctionCheck::take_outputs() {
  for (const at::Tensor& output : std::exchange(outputs_, {}))
    call_.outputs.push_back(is_measurable(output) ? std::optional(tape_->view_of(output)) : std::nullopt);
  if (!tape_->is_whole) throw Skipped{Skip::kNotFollowed};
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

at::Tensor FunctionCheck::wide_value(const at::Tensor& tensor) {
  if (!is_measurable(tensor)) return {};
  const perturb::TwinRef twin = shadow_.twins.find(tensor);
  call_.roundoff = std::max(
      call_.roundoff, compare::precision_of(shadow_.wider(tensor.device(), tensor.scalar_type())).roundoff);
  return (twin ? twin->view_for(tensor) : tensor).to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
}

void FunctionCheck::backward_begins(std::span<const at::Tensor> cotangents) {
  guarded(Progress::kWaiting, [&] {
    for (const at::Tensor& each : cotangents) call_.cotangents.push_back(wide_value(each));
    stage_ = Progress::kBackward;
  });
}

void FunctionCheck::judge() {
  if (!tape_->is_whole || tape_->precision == nullptr) throw Skipped{Skip::kNotFollowed};
  const Precision& precision = *tape_->precision;
  std::optional<Verdict> worst;
  for (std::size_t i = 0; i < call_.inputs.size(); ++i) {
    const auto& input = call_.inputs[i];
    if (!input || !needs_gradient_[i] || std::ranges::count(went_elsewhere_, i) > 0) continue;
    for (std::size_t other = 0; other < call_.inputs.size(); ++other) {  // such as x.detach()
      if (const auto& view = call_.inputs[other];
          view && view->buffer == input->buffer && !needs_gradient_[other])
        throw Skipped{Skip::kNotSmooth};
    }
    rules::DirectionalDerivatives derivatives = grad::derivatives_of(*tape_, call_, i);
    derivatives.argument = names_[i];
    if (!std::isfinite(derivatives.uncertainty)) throw Skipped{Skip::kNotSmooth};
    std::optional<Verdict> verdict = rules::assess_derivatives(
        derivatives, precision, tolerance_for(context_.options.tolerance, *label_.op));
    if (!verdict || (worst && std::pair(worst->excuse.empty(), worst->error) >=
                                  std::pair(verdict->excuse.empty(), verdict->error)))
      continue;
    verdict->shape.assign(input->sizes.begin(), input->sizes.end());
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
      if (input && !was_computed &&
          std::ranges::count(updated_sizes_, c10::multiply_integers(input->sizes)) > 0)
        went_elsewhere_.push_back(i);
    }
    judge();
    stage_ = Progress::kEnded;
    end();
  });
}

void FunctionCheck::end() {
  if (stage_.exchange(Progress::kEnded) != Progress::kEnded) context_.report.skipped(Skip::kNoBackward);
  tape_.reset();
  call_ = {};
}

}  // namespace freebench::handlers
