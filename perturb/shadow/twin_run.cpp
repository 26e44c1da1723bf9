#include "perturb/shadow/twin_run.h"

#include <algorithm>

#include "compare/device/traits.h"
#include "compare/precision.h"
#include "intercept/tensors.h"
#include "intercept/tf32.h"
#include "perturb/shadow/ties.h"

namespace freebench::perturb {
namespace {

using intercept::is_floating;
using intercept::Operand;
using Use = Argument::Use;

/// Indices and masks. Other integers, such as the pivots of a factorisation, belong with the values beside
/// them.
bool is_choice(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kLong || tensor.scalar_type() == at::kBool;
}

/// Quantised values are as good as 16 bits to whoever chooses a wider dtype.
at::ScalarType dtype_of_values(const at::Tensor& tensor) {
  if (compare::find_precision(tensor.scalar_type()) != nullptr) return tensor.scalar_type();
  return tensor.itemsize() == 1 ? at::kBFloat16 : at::kFloat;
}

}  // namespace

std::optional<at::ScalarType> TwinRun::floating_dtype() const {
  const Precision* precision = nullptr;
  for (const Operand& operand : replay_.operands()) {
    if (is_floating(operand.tensor))
      precision = coarser(precision, compare::find_precision(operand.tensor.scalar_type()));
  }
  if (precision != nullptr) return compare::dtype_of(*precision);
  if (const std::optional<at::ScalarType> given = dtype_argument()) return given;
  if (has_narrow_levels()) return at::kFloat;

  const std::optional<int> position = replay_.op().schema->argumentIndexWithName("dtype");
  const bool takes_default = replay_.op().is(Family::kComputedFactory) && replay_.operands().empty() &&
                             position && replay_.arguments()[*position].isNone();
  return takes_default && std::ranges::any_of(replay_.arguments(), &c10::IValue::isDouble)
             ? std::optional(at::kFloat)
             : std::nullopt;
}

std::optional<at::ScalarType> TwinRun::dtype_argument() const {
  for (std::size_t i = 0; i < replay_.arguments().size(); ++i) {
    const c10::IValue& value = replay_.arguments()[i];
    if (!replay_.op().arguments[i].is_dtype || !value.isInt()) continue;
    if (const at::ScalarType own = c10::toRealValueType(value.toScalarType());
        compare::find_precision(own) != nullptr)
      return own;
  }
  return std::nullopt;
}

/// One step wider than the dtype that the real call computes in.
at::ScalarType TwinRun::dtype_of_call(at::ScalarType coarsest) const {
  const Operator& op = replay_.op();
  const at::Device device = replay_.device();
  if (op.is(Family::kOpaque)) return shadow_.wider(device, coarsest);
  if (intercept::always_allows_tf32(op, device)) return shadow_.wider(device, at::kFloat);
  if (replay_.hidden_precision() == &kTFloat32) return shadow_.wider(device, at::kHalf);
  // A custom operator's other tensors, such as scales, may have one dtype that its kernels insist on.
  if (op.custom && dtype_argument()) return shadow_.wider(device, dtype_argument().value_or(coarsest));
  at::ScalarType own = coarsest;
  for (const Operand& operand : replay_.operands()) {
    if (!is_floating(operand.tensor)) continue;
    const bool decides = op.is(Family::kFirstOperandDecides) || (op.custom && operand.tensor.dim() > 0) ||
                         (operand.is_written() && !op.is(Family::kListwise));
    if (decides) return shadow_.wider(device, dtype_of_values(operand.tensor));
    if (operand.tensor.dim() > 0) own = c10::promoteTypes(own, dtype_of_values(operand.tensor));
  }
  return shadow_.wider(device, dtype_argument().value_or(own));
}

at::ScalarType TwinRun::dtype_of_twin(const at::Tensor& real) const {
  return c10::promoteTypes(dtype_of_values(real), shadow_.wider(real.device(), dtype_of_values(real)));
}

bool TwinRun::is_widened(std::size_t operand) const {
  return is_floating(replay_.operands()[operand].tensor) || (quantization && quantization->widens(operand));
}

void TwinRun::find_twin(std::size_t index, Input& input) {
  const Operand& operand = replay_.operands()[index];
  const at::Tensor& real = replay_.whole(index);
  const Operator& op = replay_.op();
  TwinRef& twin = input.twin;
  const bool packs =
      op.is(Family::kPacks) || (op.is(Family::kPacksByMask) && real.scalar_type() == at::kBool);
  if (is_backward() && operand.is_written()) shadow_.twins.resume(real);
  if (!is_backward() && operand.is_written() && shadow_.owners.contains(intercept::storage_of(real)))
    shadow_.twins.drop_parked();
  if (!packs || !is_choice(real) || operand.is_written()) {
    twin = shadow_.twins.find(part_of(real, index));
  } else if (Twin* own_choices = shadow_.twins.peek(real)) {
    shadow_.observer->not_followed(*own_choices);
  }
  if (twin && !is_floating(real) && twin->holds_levels_of_integers() != is_widened(index)) {
    if (twin->holds_levels_of_integers() && !input.is_overwritten) shadow_.observer->on_gap(Gap::kLevelsLost);
    if (operand.is_written()) shadow_.twins.drop(real);
    twin.reset();
  }
}

void TwinRun::gather_operand(std::size_t index) {
  const Operand& operand = replay_.operands()[index];
  const at::Tensor& real = replay_.whole(index);
  const intercept::Rows* rows = rows_of(index);
  const Operator& op = replay_.op();
  Input& input =
      inputs.emplace_back(Input{.is_overwritten = operand.is_written() && op.is(Family::kOverwrites)});
  TwinRef& twin = input.twin;
  const at::ScalarType own =
      is_widened(index) ? c10::promoteTypes(dtype_of_values(real), dtype) : real.scalar_type();
  const at::Device side = replay_.wide_side(real.device());
  if (operand.argument->use == Use::kOut) {
    // Afterwards, the real call's writing would pass for a hidden one, and spoil the twins of its neighbours.
    if (is_floating(real) && real.numel() > 0 && real.nbytes() < real.storage().nbytes())
      twin = shadow_.twins.find(real);
    if (twin) written_.push_back(twin->values.on(side));
    wide.push_back(real.new_empty(real.sizes(), real.options().dtype(own).device(side)));
    return;
  }
  const std::int64_t hidden_writes = shadow_.twins.hidden_writes;
  find_twin(index, input);
  if (!input.is_overwritten &&
      (shadow_.twins.hidden_writes > hidden_writes ||
       (!twin && rows == nullptr && !Part(real).is_small() && shadow_.empty_tensors.was_filled_unseen(real))))
    shadow_.observer->on_gap(Gap::kWrittenUnseen);
  if (!twin && replay_.records_graph() && !operand.required_grad && shadow_.samples.is_sampled(real))
    shadow_.observer->on_gap(Gap::kSampled);
  const bool uses_weight = operand.required_grad && !is_backward() && operand.is_leaf;
  if (uses_weight && replay_.records_graph())
    shadow_.owners.try_emplace(intercept::storage_of(real), checked_.label.place);
  input.had_twin = twin != nullptr;
  if (twin && replay_.records_graph()) twin->is_in_graph = true;
  if (!twin && operand.is_written() && is_widened(index)) {
    twin = shadow_.twins.create(part_of(real, index), dtype_of_twin(real), side);
    twin->is_state = (!input.is_overwritten && !op.is(Family::kOpaque)) || operand.required_grad;
  }
  if (twin && operand.is_written()) written_.push_back(twin->values.on(side));
  wide.push_back(wide_operand(index, own));
}

at::Tensor TwinRun::wide_operand(std::size_t index, at::ScalarType own) {
  const auto operands = replay_.operands();
  const Operand& operand = operands[index];
  const at::Tensor& real = replay_.whole(index);
  const intercept::Rows* rows = rows_of(index);
  const Operator& op = replay_.op();
  const TwinRef& twin = inputs[index].twin;
  // A cast on a device needs no launch to prepare its input.
  const at::Device side = replay_.wide_side(real.device());
  const bool converts_itself = !side.is_cpu() && !operand.is_written() &&
                               (op.is(Family::kOverwrites) || (op.is(Family::kCasts) && dtype_argument()));
  if (converts_itself) return twin ? twin->view_for(real, side) : real;
  if (twin) {
    if (twin->values.scalar_type() != own) shadow_.twins.fill();
    const at::Tensor view = twin->view_for(real, side);
    return intercept::converted(rows != nullptr ? rows->read(view) : view, own);
  }
  if (rows != nullptr) return operand.tensor.to(own, /*non_blocking=*/false, /*copy=*/true);
  if (operand.is_written()) return intercept::copy_of(intercept::moved(real, side));
  const bool is_repeated = index > 0 && !inputs[index - 1].twin && !operands[index - 1].is_written() &&
                           operands[index - 1].tensor.is_same(real);  // as in x * x
  return is_repeated ? wide.back() : shadow_.twins.wide_copy(real, own, side);
}

std::optional<Skip> TwinRun::gather() {
  shadow_.turn_to(checked_.label.place);
  sampled_ = shadow_.samples.replace_operands(checked_);
  const auto operands = replay_.operands();
  if (!shadow_.context.substitutes && !shadow_.quantizes_twins && replay_.is_plain()) {
    shadow_.follow_packing(checked_);
    quantization.emplace(shadow_.twins, checked_);
  }
  const std::optional<at::ScalarType> floating = floating_dtype();
  const auto has_twin = [&](const Operand& operand) { return shadow_.twins.peek(operand.tensor) != nullptr; };
  if (!floating && std::ranges::none_of(operands, has_twin)) return Skip::kNotFloating;
  if (replay_.is_transfer() && std::ranges::none_of(operands, has_twin)) return Skip::kTransfer;
  checked_.precision = coarser(&compare::precision_of(floating.value_or(at::kFloat)),
                               replay_.op().custom ? nullptr : replay_.hidden_precision());
  if (!shadow_.keeps_digits && !shadow_.context.substitutes && !checked_.precision->is_quantized())
    shadow_.memory.allow_residues(*checked_.precision);
  checked_.may_substitute = true;
  dtype = dtype_of_call(floating.value_or(at::kFloat));
  shadow_.context.queue.note(replay_.device());

  if (replay_.op().lookup && is_floating(operands[0].tensor) && operands[0].tensor.is_cpu() &&
      !operands[0].tensor.is_neg())
    replay_.keep_only_rows([&](const at::Tensor& indices) { return shadow_.twins.peek(indices) == nullptr; });
  shadow_.twins.tidy();
  shadow_.memory.adapt(replay_.device());
  if (!replay_.device().is_cpu()) choose_side(operand_bytes_ = bytes_needed());

  wide.reserve(operands.size());
  compare::Readout::together(shadow_.context.queue.readout(), [&] {
    for (std::size_t i = 0; i < operands.size(); ++i) gather_operand(i);
  });
  shadow_.twins.fill();
  replay_.prepare(/*keep_operands=*/false);
  if (quantization) quantization->prepare(wide, dtype);
  return std::nullopt;
}

bool TwinRun::has_own_choices() const {
  return std::ranges::any_of(
      inputs, [](const Input& each) { return each.twin && !each.twin->values.is_floating_point(); });
}

std::vector<at::Tensor> TwinRun::wide_results() const {
  const std::vector<at::Tensor>& results = checked_.results;
  if (auto masked = with_programs_mask(replay_, wide, results)) return std::move(*masked);
  std::vector<at::Tensor> twins;
  try {
    twins = replay_.run(wide, {.widen_to = dtype, .results = results});
  } catch (const c10::Error&) {
    if (has_own_choices()) throw Skipped{Skip::kOutsideDomain};  // of the twin's own indices
    throw;
  }
  if (twins.size() != results.size()) throw Skipped{Skip::kOtherShape};
  for (std::size_t i = 0; i < twins.size(); ++i) {
    const bool is_measured = results[i].defined() && twins[i].defined() && results[i].is_floating_point() &&
                             (i == 0 || !replay_.op().is(Family::kFirstResultOnly));
    if (is_measured && twins[i].sizes() != results[i].sizes()) throw Skipped{Skip::kOtherShape};
  }
  align_signs(replay_.op(), results, twins);
  if (!shadow_.context.substitutes) align_order(replay_, wide, results, twins);
  if (probe) probe(twins);
  return twins;
}

void TwinRun::store(ResultPair& pair) {
  const at::Tensor& real = pair.actual;
  TwinRef& twin = pair.twin = pair.written ? inputs[*pair.written].twin : nullptr;
  if (const intercept::Rows* rows = rows_of(pair.written))
    rows->write(twin->view_for(rows->table), pair.reference);
  else if (twin && !pair.reference.is_alias_of(twin->values.get()))
    intercept::overwrite(twin->view_for(real), pair.reference);
  if (!twin) {
    // A rehearsal's result is not used again.
    const bool may_adopt =
        pair.written ||
        (replay_.op().is(Family::kCompiledResult) && inputs[0].twin && !shadow_.context.substitutes) ||
        !std::ranges::binary_search(wide_storages_, intercept::storage_of(pair.reference));
    twin = shadow_.twins.put(real, pair.reference,
                             pair.reference.is_floating_point() ? dtype_of_twin(real) : real.scalar_type(),
                             may_adopt);
    twin->is_internal = (checked_.is_internal || replay_.op().is(Family::kSavedResult)) && !pair.written;
  }
  if (quantization) twin->lineage = quantization->lineage_of(pair);
  const bool is_gradient = is_backward() && real.is_floating_point() && real.itemsize() > 1;
  if (is_gradient && !twin->is_gradient) shadow_.made_in_backward.push_back(twin);
  twin->is_gradient = is_gradient;
  const auto reads = [&](const auto& is_so) {
    return std::ranges::any_of(inputs, [&](const Input& each) {
      return each.had_twin && !each.is_overwritten && is_so(*each.twin);
    });
  };
  twin->is_handed_over = (pair.written && twin->is_handed_over && real.numel() < twin->values.numel()) ||
                         reads([](const Twin& each) { return each.is_handed_over; });
  twin->is_only_cast = (replay_.op().is(Family::kCasts) || replay_.op().is(Family::kOverwrites)) &&
                       (!pair.written || !inputs[*pair.written].had_twin || twin->is_only_cast) &&
                       !reads([](const Twin& each) { return !each.is_only_cast; });
  twin->is_in_graph = twin->is_in_graph || replay_.records_graph();
  twin->is_loss = !is_backward() && real.numel() == 1 &&
                  (real.requires_grad() || replay_.op().is(Family::kMakesLoss)) && !twin->is_state;
}

bool TwinRun::add_integers(ResultPair pair) {
  const at::Tensor& real = pair.actual;
  if (pair.reference.scalar_type() != real.scalar_type()) return false;
  pair.reference = intercept::moved(pair.reference, real.device());
  const bool is_pivots = real.scalar_type() == at::kInt && replay_.op().is(Family::kSolvers);
  pair.sort = is_pivots ? ResultPair::Sort::kPivots : ResultPair::Sort::kChoices;
  if (shadow_.context.substitutes) {  // the program then takes the twin's
    const bool is_workspace = real.scalar_type() == at::kByte;
    if (!is_workspace) checked_.others.push_back(std::move(pair));
    return false;
  }
  if (quantization && quantization->reads_levels())
    return false;  // only rounded values can be compared, or index
  const auto reads_twin = [](const Input& each) { return each.had_twin && !each.is_overwritten; };
  if (!is_pivots && std::ranges::none_of(inputs, reads_twin)) return false;
  if (!shadow_.context.queue.defers() && real.equal(pair.reference)) return false;
  pair.flips = real.ne(pair.reference).sum();
  // An index beyond what the program had could fail a device's assertion, which ends the program.
  if (!real.is_cpu() && !is_pivots && real.scalar_type() != at::kBool)
    pair.reference.clamp_(real.min(), real.max());
  store(checked_.others.emplace_back(std::move(pair)));
  return true;
}

bool TwinRun::add(ResultPair pair) {
  if (checked_.only_weights &&
      !shadow_.owners.contains(intercept::storage_of(part_of(pair.actual, pair.written).tensor)))
    return false;
  if (!pair.reference.defined() || pair.reference.sizes() != pair.actual.sizes()) return false;
  const bool holds_levels = has_narrow_levels() && pair.reference.is_floating_point();
  if (!pair.actual.is_floating_point() && !holds_levels) return add_integers(std::move(pair));
  if (quantization) {
    quantization->adjust(pair);
  } else if (const at::ScalarType own = pair.actual.scalar_type(); c10::isFloat8Type(own)) {
    pair.reference = pair.reference.to(own).to(pair.reference.scalar_type());
  }
  const bool is_statistic = pair.index > 0 && replay_.op().is(Family::kFirstResultOnly);
  if (is_statistic) pair.sort = ResultPair::Sort::kStatistic;
  store(is_statistic ? checked_.others.emplace_back(std::move(pair))
                     : checked_.pairs.emplace_back(std::move(pair)));
  return true;
}

void TwinRun::run() {
  shadow_.samples.replace_results(sampled_, checked_);
  if (quantization) quantization->ran();
  if (!replay_.device().is_cpu() && !replay_.op().writes) make_room_for_results();
  std::vector<at::Tensor> twins = wide_results();
  std::ranges::transform(wide, std::back_inserter(wide_storages_), intercept::storage_of);
  std::ranges::sort(wide_storages_);
  const auto operands = replay_.operands();
  c10::SmallVector<std::size_t, 4> targets;  // the operand that each of the first results is
  c10::SmallVector<std::size_t, 4> hidden;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (operands[i].is_written())
      (operands[i].argument->use == Use::kHiddenWrite ? hidden : targets).push_back(i);
  }
  for (std::size_t i = 0; i < twins.size(); ++i) {
    const at::Tensor& real = checked_.results[i];
    const std::optional<std::size_t> written = i < targets.size() ? std::optional(targets[i]) : std::nullopt;
    if (!real.defined() || real.numel() == 0 || (!written && !replay_.is_new(real))) continue;
    if (!add({.actual = real, .reference = std::move(twins[i]), .index = i, .written = written}))
      shadow_.twins.drop(part_of(real, written).tensor);
  }
  for (const std::size_t i : hidden) {
    if (inputs[i].twin)
      store(checked_.others.emplace_back(ResultPair{.actual = operands[i].tensor,
                                                    .reference = wide[i],
                                                    .sort = ResultPair::Sort::kStatistic,
                                                    .written = i}));
  }
  for (const Operand& operand : operands) {
    if (operand.is_written()) shadow_.is_written(operand.tensor);
  }
}

void TwinRun::seal() {
  const auto keep_or_drop = [&](const ResultPair& pair) {
    const Part part = part_of(pair.actual, pair.written);
    pair.twin ? shadow_.twins.seal(*pair.twin, part) : shadow_.twins.drop(part.tensor);
  };
  compare::Readout::together(shadow_.context.queue.readout(), [&] {
    std::ranges::for_each(checked_.pairs, keep_or_drop);
    std::ranges::for_each(checked_.others, keep_or_drop);
  });
  shadow_.follow_byte_copy(checked_);
}

}  // namespace freebench::perturb
