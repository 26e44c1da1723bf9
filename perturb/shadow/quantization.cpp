#include "perturb/shadow/quantization.h"

#include <ATen/core/function_schema.h>

#include <bit>

#include "compare/precision.h"

namespace freebench::perturb {
namespace {

using Role = Lineage::Role;
using Bounds = std::pair<double, double>;

bool is_plain_integer(at::ScalarType dtype) { return c10::isIntegralType(dtype, /*includeBool=*/false); }

bool is_integer_range(const Bounds& bounds) {
  const auto [low, high] = bounds;
  if (!(high >= 1 && high <= 65535) || high != std::floor(high)) return false;
  const auto levels = static_cast<unsigned>(high) + 1;
  return std::has_single_bit(levels) && (low == 0 ? high > 1 : low == -high || low == -high - 1) &&
         (levels <= 256 || levels >= 32768);
}

bool is_float_range(const Bounds& bounds) {
  return bounds.first == -bounds.second && std::ranges::any_of(kSmallFloats, [&](const Precision* each) {
           return each->largest == bounds.second;
         });
}

Bounds range_of(at::ScalarType dtype) {
  if (dtype == at::kByte) return {0, 255};
  const double largest = compare::format_of(dtype).largest;
  return {-largest - (dtype == at::kChar ? 1 : 0), largest};
}

at::Tensor as_part_of(const at::Tensor& flat, const at::Tensor& tensor) {
  return intercept::plain_view(flat, tensor.sizes(), tensor.strides(), tensor.storage_offset());
}

}  // namespace

Quantization::Quantization(Twins& twins, CheckedCall& checked) : checked_(checked), replay_(*checked.replay) {
  const Operator& op = replay_.op();
  const auto operands = replay_.operands();
  const bool takes_levels =
      (op.is(Family::kTakesLevels) && !op.overload.ends_with("mode")) || op.is(Family::kCompiledResult);
  lineages_.resize(operands.size());
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const at::Tensor& real = operands[i].tensor;
    has_float8_ = has_float8_ || (real.is_floating_point() && real.itemsize() == 1);
    const Twin* twin = twins.peek(real);
    if (twin == nullptr || operands[i].argument->use == Argument::Use::kOut ||
        (operands[i].is_written() && (op.is(Family::kOverwrites) || op.is(Family::kCompiledResult))))
      continue;
    if (twin->real_dtype != real.scalar_type()) continue;

    lineages_[i] = twin->lineage;
    reads_levels_ = reads_levels_ || twin->lineage.role == Role::kLevels;
    if (takes_levels && twin->holds_levels_of_integers() && !operands[i].argument->name.starts_with("ind"))
      on_integers_ = true;
  }
  if (operands.empty()) return;
  find_part();
  find_role();
  find_step();
  if (!step && made_.role != Role::kRange) begin_pending();
  if (target_ && is_plain_integer(*target_)) {
    // Floats that are cast to int64 are indices.
    on_integers_ = step || on_integers_ || (lineage(source_).role == Role::kLevels && target_ != at::kLong);
  }
  const bool casts_to_integers = on_integers_ && target_ && is_plain_integer(*target_);
  if (step || casts_to_integers || (pending_ && part_ >= Part::kRounds)) {
    replay_.pass_through = std::make_shared<intercept::PassThrough>(
        intercept::PassThrough{.operand = source_, .is_on = !pending_.has_value() || casts_to_integers});
    if (pending_) pending_->calls.push_back(replay_.pass_through);
  }
}

const Lineage& Quantization::lineage(std::size_t operand) const { return lineages_[operand]; }

c10::IValue Quantization::argument(std::string_view name) const {
  const std::optional<int> index = replay_.op().schema->argumentIndexWithName(name);
  if (!index) return {};
  const auto operands = replay_.operands();
  const auto found =
      std::ranges::find(operands, &replay_.op().arguments[*index], &intercept::Operand::argument);
  return found != operands.end() ? found->tensor : replay_.arguments()[*index];
}

bool Quantization::widens(std::size_t operand) const {
  const intercept::Operand& each = replay_.operands()[operand];
  return on_integers_ && is_plain_integer(each.tensor.scalar_type()) &&
         !each.argument->name.starts_with("ind") && !each.tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

double Quantization::error_of_wrong_axis() const {
  if (part_ != Part::kMultiplies || lineages_.size() != 2) return 0;
  const std::size_t levels = lineage(0).role == Role::kLevels ? 0 : 1;
  const at::Tensor& scale = lineage(levels).scale;
  const at::Tensor& other = replay_.operands()[1 - levels].tensor;
  if (lineage(levels).role != Role::kLevels || lineage(1 - levels).role != Role::kRange || !scale.defined() ||
      scale.sizes() == other.sizes() || scale.device() != other.device())
    return 0;
  const at::Tensor factor = other.to(at::kFloat);
  return compare::error_of_wrong_axis(replay_.operands()[levels].tensor, scale,
                                      replay_.op().is(Family::kDivides) ? factor.reciprocal() : factor);
}

void Quantization::find_part() {
  const Operator& op = replay_.op();
  const auto operands = replay_.operands();
  if (op.is(Family::kListwise) || op.is(Family::kOpaque)) return;
  if (op.is(Family::kOverwrites) && op.is(Family::kTakesLevels)) {
    std::tie(part_, source_, target_) = std::tuple(Part::kMoves, 1, operands[0].tensor.scalar_type());
  } else if (op.is(Family::kCasts) || op.is(Family::kSavesCopy)) {
    part_ = Part::kMoves;
    if (const c10::IValue dtype = argument("dtype"); dtype.isInt()) target_ = dtype.toScalarType();
  } else if (op.is(Family::kMultiplies) && !op.overload.ends_with("mode")) {
    part_ = Part::kMultiplies;
  } else if (op.is(Family::kAdds) && op.is(Family::kTakesLevels)) {
    part_ = Part::kAdds;
  } else if (op.is(Family::kRounds) && intercept::is_floating(source())) {
    if (op.is(Family::kRoundsToNearest) && argument("decimals").isNone()) part_ = Part::kRounds;
    if (op.is(Family::kRoundsOneWay)) part_ = Part::kFloors;
  } else if (op.is(Family::kClamps)) {
    part_ = Part::kClamps;
    find_bounds();
  }
  if (target_ == source().scalar_type()) target_.reset();
  has_float8_ = has_float8_ || (target_ && c10::isFloat8Type(*target_));
}

/// Compilers split a clamp in two, so one bound stands for the range that it would be an end of.
void Quantization::find_bounds() {
  const c10::IValue low = argument("min");
  const c10::IValue high = argument("max");
  if (low.isTensor() || high.isTensor()) return;
  const Lineage& from = lineage(source_);
  Bounds bounds{low.isNone() ? 0 : low.toScalar().toDouble(), high.isNone() ? 0 : high.toScalar().toDouble()};
  if ((low.isNone() || high.isNone()) && from.role < Role::kScaled && !from.pending) return;
  if (high.isNone()) {
    // Alone it is a rectifier, but it must not hide the rounding from the other half.
    if (bounds.first == 0 && from.pending) return void(bounds_ = Bounds(0, HUGE_VAL));
    bounds.second =
        -bounds.first - (bounds.first < -1 && is_integer_range({bounds.first, -bounds.first - 1}) ? 1 : 0);
  } else if (low.isNone() && from.pending && from.pending->bounds) {
    bounds.first = from.pending->bounds->first;
  } else if (low.isNone()) {
    const bool is_signed = from.role == Role::kLevels && !from.is_shifted && bounds.second <= kInt8.largest;
    if (is_signed || !is_integer_range(bounds)) bounds.first = -bounds.second;
  }
  // Pixels and ratings saturate on purpose, so their twins do too. A zero point comes after the rounding.
  const bool has_zero_point = from.is_shifted && from.pending && from.pending->is_rounded;
  if (bounds.first == 0 && is_integer_range(bounds) && from.role != Role::kLevels && !from.has_own_scale &&
      !has_zero_point)
    return void(part_ = Part::kMoves);
  const bool is_telling = bounds.second > 1 || (low.isScalar() && high.isScalar());
  if (is_telling && (is_integer_range(bounds) || is_float_range(bounds))) bounds_ = bounds;
}

/// `scale` is the operand that comes from a range, if one does.
void Quantization::find_role_of_product(Role furthest, const intercept::Operand* scale) {
  const auto operands = replay_.operands();
  const bool was_by_range = furthest == Role::kScaledByRange && operands.back().tensor.numel() == 1;
  made_.role = furthest == Role::kLevels          ? Role::kData
               : scale != nullptr || was_by_range ? Role::kScaledByRange
                                                  : Role::kScaled;
  const bool is_by_tensor = operands.size() == 2 && intercept::is_floating(operands[0].tensor) &&
                            intercept::is_floating(operands[1].tensor);
  made_.has_own_scale = made_.role == Role::kScaledByRange || (made_.role == Role::kScaled && is_by_tensor);
  if (made_.role == Role::kScaledByRange && scale != nullptr && scale == &operands.back() &&
      !scale->is_written()) {
    const at::Tensor own = scale->tensor.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
    made_.scale = replay_.op().is(Family::kDivides) ? own : own.reciprocal();
  }
}

void Quantization::find_role() {
  const Operator& op = replay_.op();
  const auto operands = replay_.operands();
  if (op.is(Family::kRanges)) return void(made_.role = Role::kRange);
  const auto* const range = std::ranges::find(lineages_, Role::kRange, &Lineage::role);
  const auto* const furthest = std::ranges::max_element(lineages_, {}, &Lineage::role);
  const intercept::Operand* scale = range != lineages_.end() ? &operands[range - lineages_.begin()] : nullptr;
  if (scale != nullptr && !op.is(Family::kProducts) && !op.is(Family::kListwise)) {
    const auto is_data = [&](const intercept::Operand& each) {
      const Role role = lineage(&each - operands.data()).role;
      return role != Role::kRange && each.is_input() && each.tensor.numel() > 1 &&
             !(each.is_written() && op.is(Family::kOverwrites)) && each.tensor.scalar_type() != at::kBool &&
             (each.required_grad || role == Role::kLevels || each.tensor.numel() > scale->tensor.numel());
    };
    if (std::ranges::none_of(operands, is_data)) return void(made_.role = Role::kRange);
  }
  if (part_ == Part::kMultiplies) {
    find_role_of_product(furthest->role, scale);
  } else if (part_ != Part::kNone || op.is(Family::kCompiledResult) ||
             (has_narrow_levels() && op.is(Family::kTakesLevels) && !op.is(Family::kProducts))) {
    if (furthest->role != Role::kRange)
      made_ = {.role = furthest->role,
               .is_shifted = furthest->is_shifted,
               .has_own_scale = furthest->has_own_scale,
               .scale = furthest->scale};
    made_.is_shifted = made_.is_shifted || part_ == Part::kAdds;
  }
}

/// Bytes that were scaled by a constant are pixels.
static bool may_become_levels(const Lineage& from, at::ScalarType target, bool has_levels) {
  if (from.role < Role::kScaled && !from.pending) return false;
  return target != at::kByte || from.has_own_scale || has_levels || from.role == Role::kLevels;
}

void Quantization::find_step() {
  const Lineage& from = lineage(source_);
  const PendingRounding none;
  const PendingRounding& earlier = from.pending ? *from.pending : none;
  std::optional<Bounds> bounds = bounds_ ? bounds_ : earlier.bounds;
  const bool has_levels = bounds && is_integer_range(*bounds);
  // Coordinates are floored and clamped to [0, size - 1] too.
  const auto fits = [&](bool is_floored) { return has_levels && (!is_floored || bounds->first < 0); };
  const Precision* format = has_levels ? &integer_with(bounds->second - bounds->first + 1) : nullptr;
  const bool is_rounded = earlier.is_rounded || earlier.is_floored || from.role == Role::kLevels;
  bool truncates = earlier.is_floored;
  if (made_.role == Role::kRange) return;
  if (replay_.op().is(Family::kFakeQuantizes)) {
    bounds = Bounds(argument("quant_min").toInt(), argument("quant_max").toInt());
    format = &integer_with(bounds->second - bounds->first + 1);
  } else if (target_ && c10::isFloat8Type(*target_)) {
    format = &compare::format_of(*target_);
    bounds = range_of(*target_);
  } else if (target_ == at::kChar || target_ == at::kByte) {
    if (!may_become_levels(from, *target_, has_levels)) return;
    truncates = truncates || !is_rounded;
    if (!has_levels) std::tie(format, bounds) = std::pair(&kInt8, range_of(*target_));
  } else if (part_ == Part::kRounds || part_ == Part::kFloors) {
    truncates = part_ == Part::kFloors;
    if (!fits(truncates) && (truncates || from.role != Role::kScaledByRange)) return;
    if (!has_levels) bounds.reset();
  } else if (!bounds_ || !is_rounded || !fits(earlier.is_floored) ||
             (from.role == Role::kLevels && !has_levels)) {
    return;
  }
  begin_step(earlier, format, bounds.value_or(Bounds()), truncates);
}

void Quantization::begin_step(const PendingRounding& earlier, const Precision* format,
                              std::pair<double, double> bounds, bool truncates) {
  const Lineage& from = lineage(source_);
  const auto [low, high] = bounds;
  step = Step{.tensors = {.scale = from.scale, .low = low, .high = high},
              .format = format,
              .truncates = truncates,
              // Without a clamp or a scale from their range, such values may be the numbers of buckets.
              .is_biased = truncates && !from.is_shifted &&
                           (bounds_ || earlier.bounds || from.role == Role::kScaledByRange),
              .is_shifted = from.is_shifted && low >= 0,
              .clamped_at = earlier.bounds ? std::optional(earlier.clamped_at) : std::nullopt};
  if (!replay_.op().is(Family::kFakeQuantizes)) made_.role = Role::kLevels;
  for (const auto& call : earlier.calls) call->is_on = true;
}

void Quantization::begin_pending() {
  const bool begins = made_.role != Role::kLevels && intercept::is_floating(source()) &&
                      (part_ == Part::kClamps ? bounds_.has_value()
                                              : part_ >= Part::kRounds && (made_.role >= Role::kScaled ||
                                                                           lineage(source_).pending));
  const c10::IValue alpha = part_ == Part::kAdds ? argument("alpha") : c10::IValue();
  const bool goes_on = part_ == Part::kMoves || (alpha.isScalar() && alpha.toScalar().equal(1) &&
                                                 !replay_.op().is(Family::kNegatesFirst));
  if (!begins && !goes_on) return;
  PendingRounding made;
  bool has_earlier = false;
  for (const Lineage& each : lineages_) {
    if (!each.pending || each.pending->age >= kLongestQuantizer) continue;
    has_earlier = true;
    made.is_rounded = made.is_rounded || each.pending->is_rounded;
    made.is_floored = made.is_floored || each.pending->is_floored;
    if (each.pending->bounds)
      std::tie(made.bounds, made.clamped_at) = std::tie(each.pending->bounds, each.pending->clamped_at);
    made.age = std::max(made.age, each.pending->age + 1);
    made.calls.insert(made.calls.end(), each.pending->calls.begin(), each.pending->calls.end());
  }
  if (!begins && !has_earlier) return;
  made.is_rounded = made.is_rounded || part_ == Part::kRounds;
  made.is_floored = made.is_floored || part_ == Part::kFloors;
  if (bounds_) std::tie(made.bounds, made.clamped_at) = std::tie(bounds_, checked_.label);
  pending_ = std::move(made);
}

void Quantization::prepare(std::span<at::Tensor> wide, at::ScalarType dtype) {
  if (!step && !pending_) return;
  const bool keeps_values = step || part_ >= Part::kRounds;
  const auto copy = [&](const at::Tensor& each) {
    return each.to(dtype, /*non_blocking=*/false, /*copy=*/true);
  };
  at::Tensor real = keeps_values ? copy(source()) : at::Tensor();
  at::Tensor twin = keeps_values ? copy(wide[source_]) : at::Tensor();
  for (std::size_t i = 0; i < lineages_.size(); ++i) {
    const std::shared_ptr<const PendingRounding>& earlier = lineages_[i].pending;
    if (!earlier || (keeps_values && i != source_)) continue;
    const double sign = i == 1 && replay_.op().is(Family::kNegatesSecond) ? -1 : 1;
    const auto add = [&](at::Tensor& sum, const at::Tensor& flat) {
      const at::Tensor part = as_part_of(flat, replay_.operands()[i].tensor);
      sum = sum.defined() ? sum.add(part, sign) : part.mul(sign);
    };
    add(real, earlier->of_real);
    add(twin, earlier->of_twin);
  }
  if (pending_) return void(std::tie(pending_->of_real, pending_->of_twin) = std::tie(real, twin));
  step->tensors.before = real;
  wide[source_] = twin;
}

void Quantization::undo_fake_quantization(Step& made) const {
  const c10::IValue axis = argument("axis").isInt() ? argument("axis") : argument("ch_axis");
  const at::Tensor& before = made.tensors.before;
  const auto parameter = [&](const char* name) {
    const c10::IValue value = argument(name);
    if (value.isScalar()) return before.new_full({}, value.toScalar());
    std::vector<std::int64_t> shape(before.dim(), 1);
    if (value.toTensor().numel() > 1) shape[c10::maybe_wrap_dim(axis.toInt(), before.dim())] = -1;
    return value.toTensor().to(before.options()).reshape(shape);
  };
  const at::Tensor scale = parameter("scale");
  const at::Tensor zero = parameter("zero_point");
  made.tensors.after = made.tensors.after.to(before.options()).div(scale).add_(zero).round_();
  made.tensors.before = before.div(scale).add_(zero);
  made.tensors.scale = scale;
  made.is_shifted = true;
}

void Quantization::ran() {
  if (!replay_.pass_through) return;
  const bool is_fake = replay_.op().is(Family::kFakeQuantizes);
  // An observer's state comes first, and the mask last.
  const std::size_t result = is_fake ? checked_.results.size() - 2 : 0;
  replay_.pass_through->results = checked_.results.size();
  replay_.pass_through->result = result;
  if (!step) return;
  step->result = result;
  step->tensors.after = checked_.results[result];
  step->tensors.before = step->tensors.before.to(step->tensors.after.device()).expand_as(step->tensors.after);
  if (is_fake) undo_fake_quantization(*step);
}

bool Quantization::rounds_scale() const {
  const bool rounds =
      part_ == Part::kRounds || part_ == Part::kFloors || (target_ && c10::isFloat8Type(*target_));
  return rounds && made_.role == Role::kRange;
}

void Quantization::adjust(ResultPair& pair) const {
  if (!rounds_scale() || !pair.reference.is_floating_point()) return;
  const at::Tensor programs = pair.actual.to(pair.reference.scalar_type());
  pair.reference = programs.where(programs.isfinite(), pair.reference);
}

Lineage Quantization::lineage_of(const ResultPair& pair) const {
  if (pair.sort != ResultPair::Sort::kValues) return {};
  Lineage made = made_;
  const at::Tensor& real = pair.actual;
  if (!real.is_floating_point() || (real.itemsize() == 1 && made.role != Role::kRange))
    made.role = Role::kLevels;
  if (!pending_ || !real.is_floating_point() || !real.is_non_overlapping_and_dense() ||
      real.numel() != pair.twin->values.numel())
    return made;
  PendingRounding pending = *pending_;
  const auto flatten = [&](at::Tensor& values, const at::Tensor& now) {
    const at::Tensor flat = real.new_empty({real.numel()}, pair.twin->values.scalar_type());
    as_part_of(flat, real).copy_(part_ >= Part::kRounds ? values.sub(now) : values);
    values = flat;
  };
  flatten(pending.of_real, real);
  flatten(pending.of_twin, pair.reference);
  made.pending = std::make_shared<const PendingRounding>(std::move(pending));
  return made;
}

}  // namespace freebench::perturb
