#include "shadow/operands.h"

#include <algorithm>
#include <cmath>

#include "compare/tolerance.h"
#include "intercept/tensors.h"

namespace freebench::shadow {
namespace {

using intercept::Operand;

bool none(std::size_t /*operand*/) { return false; }

}  // namespace

void Operands::measure_ahead(compare::Readout& readout, c10::function_ref<bool(std::size_t)> is_traced) {
  ahead_ = Ahead{.count = count(),
                 .has_floating = has_floating(),
                 .has_non_finite_constant = has_non_finite_constant(),
                 .contents = contents(&readout, is_traced),
                 .small_views = small_views(&readout)};
  replay_ = nullptr;
  wide_ = nullptr;
}

bool Operands::has_floating() const {
  if (ahead_) return ahead_->has_floating;
  return std::ranges::any_of(replay_->operands(), intercept::is_floating, &Operand::tensor);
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
  for (std::size_t i = 0; i < count(); ++i) {
    const Operand& operand = replay_->operands()[i];
    if (operand.is_written() || !operand.tensor.is_floating_point() || is_left_out(i)) continue;
    all.push_back({.summary = compare::summary(operand.tensor, readout),
                   .count = operand.tensor.numel(),
                   .is_constant = !intercept::is_floating(operand.tensor)});
  }
  return all;
}

Operands::Views Operands::small_views(compare::Readout* readout) const {
  if (ahead_) return ahead_->small_views;
  Views views;
  for (std::size_t i = 0; i < count(); ++i) {
    const Operand& operand = replay_->operands()[i];
    const at::Tensor& real = operand.tensor;
    if (!operand.is_written() && intercept::is_floating(real) && real.numel() < compare::kJump &&
        compare::kJump * real.nbytes() <= real.storage().nbytes())
      views.push_back(compare::measure(real, (*wide_)[i], {}, readout));
  }
  return views;
}

Handed Operands::handed() const {
  Handed handed{.as_constant = has_non_finite_constant()};
  for (const Content& content : contents(nullptr, none)) {
    const compare::Moments& counts = content.summary->finite;
    handed.nan = handed.nan || counts.nans > 0;
    handed.infinity = handed.infinity || counts.above + counts.below > 0;
    handed.as_constant = handed.as_constant || (content.is_constant && !std::isfinite(content.summary->max));
  }
  handed.zero = !ahead_ && std::ranges::any_of(replay_->operands(), [](const Operand& each) {
    return !each.is_written() && each.tensor.is_floating_point() && each.tensor.eq(0).any().item<bool>();
  });
  return handed;
}

double Operands::error_of_small_views() const {
  double error = 0;
  for (const auto& view : small_views(nullptr)) error = std::max(error, view->distance.relative());
  return error;
}

std::pair<double, std::int64_t> Operands::only_operand() const {
  const std::vector<Content> all = contents(nullptr, none);
  if (all.empty()) return {0, 1};
  return {std::sqrt(all.front().summary->finite.squares), all.front().count};
}

}  // namespace freebench::shadow
