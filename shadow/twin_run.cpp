// Before the real call: gathering what the twin runs on.
#include "shadow/twin_run.h"

#include <algorithm>

#include "intercept/tensors.h"

namespace freebench::shadow {
namespace {

using intercept::Family;
using intercept::is_floating;
using intercept::Operand;
using Use = intercept::Argument::Use;

/// The turn of a loop from which its updates are measured against their increments.
constexpr int kFirstWatchedTurn = 4;

/// Indices and masks. Other integers, such as the pivots of a factorisation, belong with the values beside
/// them.
bool is_choice(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kLong || tensor.scalar_type() == at::kBool;
}

bool is_weight(const at::Tensor& tensor) {
  return tensor.is_view() ? tensor._base().is_leaf() : tensor.is_leaf();
}

}  // namespace

TwinRun::TwinRun(Shadow& shadow, const intercept::Call& call, const Label& label,
                 const intercept::Operator& outer)
    : shadow_(shadow),
      replay_(call),
      judgement_(shadow, {.label = label, .op = &call.op(), .outer = &outer}, {replay_, wide_},
                 replay_.hidden_autocast()) {}

std::optional<at::ScalarType> TwinRun::floating_dtype() const {
  const compare::Precision* precision = nullptr;
  for (const Operand& operand : replay_.operands()) {
    if (is_floating(operand.tensor))
      precision = compare::coarser(precision, compare::find_precision(operand.tensor.scalar_type()));
  }
  if (precision != nullptr) return precision->dtype;
  for (std::size_t i = 0; i < replay_.arguments().size(); ++i) {
    const c10::IValue& value = replay_.arguments()[i];
    if (!replay_.op().arguments[i].is_dtype) continue;
    if (value.isInt() && compare::find_precision(value.toScalarType()) != nullptr)
      return value.toScalarType();
    const bool has_fraction = std::ranges::any_of(replay_.arguments(), &c10::IValue::isDouble);
    if (value.isNone() && replay_.op().is(Family::kComputedFactory) && replay_.operands().empty() &&
        has_fraction)
      return at::kFloat;
  }
  return std::nullopt;
}

void TwinRun::gather(std::size_t index) {
  const Operand& operand = replay_.operands()[index];
  const at::Tensor& real = operand.tensor;
  const intercept::Operator& op = replay_.op();
  const bool begins_argument = index == 0 || replay_.operands()[index - 1].argument != operand.argument;
  Judgement::Input input{.is_overwritten = operand.is_written() && op.is(Family::kOverwrites),
                         .storage = intercept::storage_of(real)};
  TwinRef& twin = twins_.emplace_back();
  const at::ScalarType dtype =
      is_floating(real) ? c10::promoteTypes(real.scalar_type(), dtype_) : real.scalar_type();
  if (operand.argument->use == Use::kOut) {
    wide_.push_back(real.new_empty(real.sizes(), dtype));
    judgement_.add(std::move(input), begins_argument);
    return;
  }
  const bool packs =
      op.is(Family::kPacks) || (op.is(Family::kPacksByMask) && real.scalar_type() == at::kBool);
  const bool takes_programs =
      is_backward() ? operand.argument->chooses_branch || is_choice(real) : packs && is_choice(real);
  if (!takes_programs || operand.is_written()) twin = shadow_.twins.find(real);
  const bool uses_weight = operand.required_grad && !is_backward() && is_weight(real);
  if (uses_weight && replay_.records_graph()) shadow_.updates.used(real, label().place);
  if (twin) {
    input.trace = twin->trace;
    input.is_gradient = twin->is_gradient;
  } else if (is_floating(real) && !is_backward() && !shadow_.fixes && !replay_.records_graph() &&
             op.is(Family::kUpdates) && (operand.argument == op.arguments.data() || operand.is_written())) {
    input.update = shadow_.updates.begin(real, shadow_.agenda.readout());
  }
  if (!twin && operand.is_written() && is_floating(real)) {
    twin = shadow_.twins.create(real, dtype);
    twin->is_state = !input.is_overwritten || real.requires_grad();
  }
  judgement_.add(std::move(input), begins_argument);
  if (twin) {
    wide_.push_back(twin->view_for(real));
  } else if (index > 0 && !operand.is_written() && !twins_[index - 1] &&
             !replay_.operands()[index - 1].is_written() &&
             replay_.operands()[index - 1].tensor.is_same(real)) {
    wide_.push_back(wide_.back());  // as in x * x
  } else {
    wide_.push_back(operand.is_written() ? intercept::copy_of(real)
                                         : shadow_.twins.wide_copy(real, dtype, uses_weight));
  }
}

void TwinRun::watch_increment() {
  const intercept::Operator& op = replay_.op();
  const auto operands = replay_.operands();
  const auto inputs = judgement_.inputs();
  const auto in_loop = [](const Judgement::Input& input) {
    return input.is_traced() && input.trace->loop.turns >= kFirstWatchedTurn;
  };
  if (!op.is(Family::kUpdates) || judgement_.is_listwise() || std::ranges::none_of(inputs, in_loop) ||
      !is_floating(operands[0].tensor))
    return;
  // In `step + total` the total comes second.
  const auto norm = [&](std::size_t i) { return inputs[i].is_traced() ? inputs[i].trace->norm : 0; };
  const std::size_t total =
      !op.writes && op.is(Family::kAdds) && operands.size() == 2 && norm(1) > norm(0) ? 1 : 0;
  real_before_ = *sample_of(operands[total].tensor);
  twin_before_ = *sample_of(wide_[total]);
}

void TwinRun::prepare_probes() {
  const intercept::Operator& op = replay_.op();
  const auto operands = replay_.operands();
  if (shadow_.fixes || op.composite || op.is(Family::kOverwrites) || !shadow_.sampler.chooses(op, label()))
    return;
  for (const Operand& operand : operands) {
    const bool will_change = op.writes && std::ranges::any_of(operands, [&](const Operand& other) {
                               return other.is_written() && other.tensor.is_alias_of(operand.tensor);
                             });
    repeat_.push_back(will_change ? intercept::copy_of(operand.tensor) : operand.tensor);
  }
  // Where the twin is wider, its own distance shows whatever noise of its size could.
  const auto is_no_wider = [&](const Operand& operand) { return operand.tensor.scalar_type() == dtype_; };
  if (!op.writes && !op.is(Family::kDiscontinuous) && std::ranges::any_of(operands, is_no_wider)) {
    noisy_ = with_noise(replay_, wide_);
  }
}

std::optional<Skip> TwinRun::prepare() {
  if (replay_.obstacle()) return replay_.obstacle();
  const auto operands = replay_.operands();
  const std::optional<at::ScalarType> floating = floating_dtype();
  const auto has_twin = [&](const Operand& operand) { return shadow_.twins.peek(operand.tensor) != nullptr; };
  if (!floating && (is_backward() || std::ranges::none_of(operands, has_twin))) return Skip::kNotFloating;
  judgement_.set_precision(compare::precision_of(floating.value_or(at::kFloat)));
  dtype_ = shadow_.dtype(replay_.device(), floating.value_or(at::kFloat));
  shadow_.agenda.note(replay_.device());

  std::int64_t bytes = 0;
  for (const Operand& operand : operands) {
    const bool needs_whole = operand.is_written() && !has_twin(operand);
    const std::size_t elements = needs_whole
                                     ? operand.tensor.storage().nbytes() / operand.tensor.itemsize()
                                     : std::min(operand.tensor.numel(), intercept::extent_of(operand.tensor));
    bytes += static_cast<std::int64_t>(elements * c10::elementSize(dtype_));
  }
  shadow_.ledger.dropped_twins(shadow_.twins.make_room(bytes, replay_.device()));

  wide_.reserve(operands.size());
  for (std::size_t i = 0; i < operands.size(); ++i) gather(i);
  replay_.prepare(/*keep_operands=*/false);
  if (!shadow_.agenda.defers()) {
    watch_increment();
    prepare_probes();
  }
  return std::nullopt;
}

void TwinRun::abandon() {
  for (const Operand& operand : replay_.operands())
    shadow_.bypass(*operand.argument, operand.tensor, /*loses_trail=*/true);
}

}  // namespace freebench::shadow
