#include "handlers/twin_check/operands.h"

#include <algorithm>
#include <cmath>

#include "compare/precision.h"
#include "intercept/tensors.h"

namespace freebench::handlers {
namespace {

using intercept::Operand;

bool none(std::size_t /*operand*/) { return false; }

}  // namespace

void Operands::measure_ahead(compare::Readout& readout, c10::function_ref<bool(std::size_t)> has_state) {
  compare::Readout::together(&readout, [&] {
    ahead_ = Ahead{.count = operand_count(),
                   .has_non_finite_constant = has_non_finite_constant(),
                   .contents = contents(&readout, has_state)};
  });
  replay_ = nullptr;
  wide_ = nullptr;
}

std::optional<Distance> Operands::experiment(Runs& runs, const auto& choose) const {
  if (ahead_ || (replay_->op().writes && before.empty() && !replay_->op().is(Family::kOverwrites)))
    return std::nullopt;
  const at::ScalarType dtype = result_->reference.scalar_type();
  const auto [run, is_new] = runs.try_emplace(dtype);
  std::vector<at::Tensor>& again = run->second;
  if (is_new) {
    std::vector<at::Tensor> tensors;
    for (const Operand& operand : replay_->operands()) {
      const at::Tensor& twin = (*wide_)[tensors.size()];
      const at::Tensor real =
          intercept::moved(before.empty() ? operand.tensor : before[tensors.size()], twin.device());
      const at::Tensor chosen = intercept::is_floating(twin) ? choose(real, twin) : real;
      tensors.push_back(operand.is_written() && chosen.is_same(real) ? intercept::copy_of(chosen) : chosen);
    }
    try {
      again = replay_->run(tensors, {.widen_to = dtype});
    } catch (const Skipped&) {  // NOLINT(bugprone-empty-catch): the experiment then says nothing
    }
  }
  if (result_->index >= again.size() || again[result_->index].sizes() != result_->actual.sizes())
    return std::nullopt;
  return compare::distance(result_->actual, again[result_->index]);
}

std::optional<Distance> Operands::on_real_inputs() const {
  return experiment(on_real_inputs_, [](const at::Tensor& real, const at::Tensor& twin) {
    return intercept::converted(real, twin.scalar_type());
  });
}

std::optional<Distance> Operands::with_same_underflow() const {
  return experiment(with_same_underflow_, [](const at::Tensor& real, const at::Tensor& twin) {
    const double tiny = compare::format_of(real.scalar_type()).smallest_normal;
    return real.to(twin.scalar_type()).where(twin.abs().lt(tiny).logical_or(real.eq(0)), twin);
  });
}

bool Operands::has_non_finite_constant() const {
  if (ahead_) return ahead_->has_non_finite_constant;
  return std::ranges::any_of(replay_->arguments(), [](const c10::IValue& argument) {
    return argument.isDouble() && !std::isfinite(argument.toDouble());
  });
}

std::vector<Operands::Content> Operands::contents(compare::Readout* readout,
                                                  c10::function_ref<bool(std::size_t)> is_left_out) const {
  if (ahead_) return ahead_->contents;
  std::vector<Content> all;
  for (std::size_t i = 0; i < operand_count(); ++i) {
    const Operand& operand = replay_->operands()[i];
    if (operand.is_written() || !operand.tensor.is_floating_point() || is_left_out(i) ||
        operand.tensor.scalar_type() == at::kFloat4_e2m1fn_x2)
      continue;
    const at::Tensor values = operand.tensor.itemsize() == 1 ? operand.tensor.to(at::kFloat) : operand.tensor;
    all.push_back({.against_itself = compare::measure(values, values, {}, readout),
                   .is_constant = !intercept::is_floating(operand.tensor)});
  }
  return all;
}

rules::InputValues Operands::input_values() const {
  rules::InputValues values{.as_constant = has_non_finite_constant()};
  for (const Content& content : contents(nullptr, none)) {
    const NonFinite& counts = content.against_itself->distance.non_finite;
    values.nan = values.nan || counts.shared_nan > 0;
    values.infinity = values.infinity || counts.shared_infinite > 0;
    values.as_constant =
        values.as_constant || (content.is_constant && counts.shared_nan + counts.shared_infinite > 0);
  }
  values.zero = !ahead_ && std::ranges::any_of(replay_->operands(), [](const Operand& each) {
    return !each.is_written() && each.tensor.is_floating_point() && each.tensor.itemsize() > 1 &&
           each.tensor.eq(0).any().item<bool>();
  });
  return values;
}

}  // namespace freebench::handlers
