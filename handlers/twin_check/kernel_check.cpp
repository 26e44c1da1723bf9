#include "handlers/twin_check/kernel_check.h"

#include <ATen/ops/full_like.h>

#include <unordered_set>

#include "compare/precision.h"
#include "intercept/operator_cache.h"
#include "perturb/shadow/ties.h"
#include "rules/probes.h"
#include "rules/quantization.h"

namespace freebench::handlers {

using intercept::is_floating;
using intercept::Operand;

namespace {

/// Of a call that multiplies by a number, or interpolates by one. 0 for any other.
double rate_of(const intercept::Replay& replay) {
  const Operator& op = replay.op();
  const bool interpolates = op.is(Family::kInterpolates);
  if (!interpolates && !op.is(Family::kScales)) return 0;
  c10::IValue number = replay.arguments().back();
  const Operand& last = replay.operands().back();
  if (last.tensor.unsafeGetTensorImpl()->is_wrapped_number()) number = last.tensor.item();
  if (!number.isDouble()) return 0;
  return interpolates ? number.toDouble() : 1 - number.toDouble();
}

}  // namespace

KernelCheck::KernelCheck(TwinCheck& check, CheckedCall& checked, perturb::TwinRun& run)
    : check_(check),
      checked_(checked),
      replay_(*checked.replay),
      run_(run),
      errors_(check.pending_, check.substitutes_,
              {checked.label, &replay_.op(), checked.named, checked.precision}, {replay_, run_.wide},
              replay_.hidden_precision()) {
  const Operator& op = replay_.op();
  const auto operands = replay_.operands();
  const bool may_update = op.is(Family::kUpdates) && checked.label.stage == Stage::kForward &&
                          !check.substitutes_ && !replay_.records_graph();
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const Operand& operand = operands[i];
    const auto& [twin, had_twin, is_overwritten] = run_.inputs[i];
    KernelErrors::Input input{.is_overwritten = is_overwritten,
                              .storage = intercept::storage_of(replay_.whole(i))};
    if (!had_twin && !is_overwritten && is_floating(operand.tensor))
      check.detours_.is_taken_as_exact(operand.tensor);
    if (had_twin) {
      input.state = state_of(*twin);
    } else if (may_update && is_floating(operand.tensor) && operand.argument->use != Argument::Use::kOut &&
               (operand.argument == op.arguments.data() || operand.is_written())) {
      const auto owner = check.shadow_.owners.find(input.storage);
      input.update = begin_update(replay_.whole(i), check.shadow_.samples.shape_of(replay_.whole(i)),
                                  owner == check.shadow_.owners.end() ? nullptr : owner->second,
                                  check.context_.queue.readout());
    }
    errors_.add(std::move(input), /*begins_argument=*/i == 0 || operands[i - 1].argument != operand.argument);
  }
  if (may_update && !operands.empty()) errors_.rate = rate_of(replay_);
  check.judge_.tape.will_run(checked, run_);
  if (check.substitutes_) substitute_constants();
  if (check.context_.queue.defers()) {
    keep_uninitialised();
    return;
  }
  check_axis();
  if (check.judge_.tape.get() != nullptr) constants_ = check.judge_.constants.suspects_in(checked, run_);
  prepare_probes();
}

void KernelCheck::substitute_constants() {
  at::Tensor result = check_.judge_.constants.wide_result_of(checked_, run_);
  if (!result.defined()) return;
  run_.probe = [result = std::move(result)](std::vector<at::Tensor>& twins) { twins.at(0).copy_(result); };
}

void KernelCheck::check_axis() {
  if (!run_.quantization) return;
  if (const auto verdict = rules::assess_axis(run_.quantization->error_of_wrong_axis()))
    check_.flag(checked_.label, replay_.op(), *checked_.precision, *verdict);
}

/// Of all the copies that a sampled call makes, a step that defers needs only these.
void KernelCheck::keep_uninitialised() {
  if (!replay_.op().is(Family::kOpaque) || replay_.op().is(Family::kOverwrites)) return;
  for (const Operand& operand : replay_.operands()) {
    is_uninitialised_.push_back(operand.is_written() && operand.tensor.itemsize() > 1 &&
                                check_.shadow_.empty_tensors.is_uninitialised(operand.tensor));
    repeat_.push_back(is_uninitialised_.back() ? intercept::copy_of(operand.tensor) : at::Tensor());
  }
}

void KernelCheck::prepare_probes() {
  const Operator& op = replay_.op();
  const auto operands = replay_.operands();
  const bool cannot_repeat = replay_.may_draw() && !op.custom && !replay_.device().is_cpu();
  if (check_.substitutes_ || cannot_repeat || replay_.widens_on_host()) return;
  is_sampled_ = check_.sampler_.chooses(op, checked_.label);
  if (op.is(Family::kOverwrites) || op.is(Family::kCompiledResult) ||
      (!is_sampled_ && !op.is(Family::kOpaque)))
    return;
  may_repeat_ = is_sampled_ && !op.composite && !run_.has_narrow_levels() && !replay_.pass_through;
  std::unordered_set<const c10::StorageImpl*> written;
  for (const Operand& operand : operands) {
    if (operand.is_written()) written.insert(intercept::storage_of(operand.tensor));
  }
  for (const Operand& operand : operands) {
    const bool will_change = written.contains(intercept::storage_of(operand.tensor));
    repeat_.push_back(will_change ? intercept::copy_of(operand.tensor) : operand.tensor);
    is_uninitialised_.push_back(op.is(Family::kOpaque) && operand.tensor.itemsize() > 1 &&
                                check_.shadow_.empty_tensors.is_uninitialised(operand.tensor));
  }
  errors_.operands.before = repeat_;
  // Where the twin is wider, its own distance shows whatever noise of its size could. In float32, such noise
  // would make a fault of any exact difference.
  const auto is_no_wider = [&](const Operand& operand) {
    return operand.tensor.scalar_type() == at::kDouble;
  };
  if (op.writes || (!may_repeat_ && !op.is(Family::kOpaque)) || op.is(Family::kDiscontinuous) ||
      std::ranges::none_of(operands, is_no_wider))
    return;
  noisy_ = perturb::with_noise(replay_, run_.wide);
  run_.probe = [this](std::vector<at::Tensor>& twins) { probe_with_noise(twins); };
}

void KernelCheck::probe_with_noise(std::vector<at::Tensor>& twins) {
  if (twins.empty() || !twins[0].defined() || !twins[0].is_floating_point()) return;
  std::vector<at::Tensor> moved = replay_.run(noisy_, {.widen_to = run_.dtype});
  if (moved[0].sizes() != twins[0].sizes()) return;
  perturb::align_signs(replay_.op(), checked_.results, moved);
  is_moved_by_noise_ = rules::is_moved_by_noise(compare::distance(moved[0], twins[0]),
                                                replay_.op().is(Family::kSolvers) || replay_.op().custom);
  if (is_moved_by_noise_) twins = std::move(moved);
}

std::shared_ptr<const CallSnapshot> KernelCheck::snapshot() const {
  if (check_.substitutes_ || run_.has_narrow_levels() || replay_.operands().empty() ||
      replay_.op().is(Family::kOpaque))
    return nullptr;
  if (replay_.op().writes && repeat_.empty())
    return nullptr;  // only a sampled call has kept what it overwrote
  intercept::Replay as_it_was = replay_;
  for (std::size_t i = 0; i < repeat_.size(); ++i) as_it_was.operands()[i].tensor = repeat_[i];
  return check_.context_.reproducers.record(checked_.label, as_it_was);
}

void KernelCheck::check_repeat(const at::Tensor& result) {
  constexpr double kOtherGarbage = -12288;  // every dtype holds it
  if (!may_repeat_ || !replay_.may_repeat() || replay_.widens_on_host()) return;
  std::vector<at::Tensor> operands = repeat_;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (replay_.operands()[i].is_written()) operands[i] = intercept::copy_of(operands[i]);
    if (is_uninitialised_[i]) operands[i] = at::full_like(operands[i], kOtherGarbage);
  }
  at::Tensor again = replay_.run(operands, {}).at(0);
  if (!again.defined() || again.sizes() != result.sizes()) return;
  if (!is_uninitialised_.empty() && is_uninitialised_[0])
    again = again.where(again.ne(kOtherGarbage), result);  // what the kernel does not write
  const rules::Kernel& kernel = *errors_.kernel_for(&compare::format_of(result.scalar_type()));
  std::optional<Verdict> verdict =
      rules::assess_repeat(compare::distance(result, again).relative(), *kernel.precision,
                           check_.pending_.chosen_tolerance(kernel), replay_.adds_in_any_order());
  if (!verdict) return;
  if (std::ranges::count(is_uninitialised_, true) > 0)
    verdict->evidence += " The repeat found other values in the tensors that came from empty().";
  verdict->shape = result.sizes().vec();
  verdict->record = [this](const Label& /*label*/) { return snapshot(); };
  check_.flag(kernel.label, *kernel.op, *kernel.precision, *verdict);
}

/// Those on the way to a gradient count. One in a metric, or in decoding, would only be noise.
bool KernelCheck::follows_near_ties() const {
  const Place* place = checked_.label.place;
  const bool is_rehearsal = intercept::current_source() != nullptr;
  return run_.has_own_choices() || checked_.label.stage == Stage::kBackward ||
         ((replay_.records_graph() || is_rehearsal) &&
          (!checked_.pairs.empty() || (place != nullptr && place->is_in_module)));
}

/// torch's own kernels round to nearest, and err to one side only for their inputs' sake, as when they add
/// too little.
void KernelCheck::check_signs(const rules::ErrorState& state, const KernelErrors::Result& result) {
  const Operator& op = replay_.op();
  const bool is_foreign = op.custom || (op.is(Family::kOpaque) && !op.is(Family::kCompiledResult));
  if (!is_foreign || !is_sampled_ || result.index > 0 || !state.trail || !state.trail->own_error ||
      result.own->is_quantized())
    return;
  if (std::optional<Verdict> verdict =
          check_.one_sided_.add(checked_.label, *state.trail->own_error, *result.own)) {
    verdict->shape.assign(result.shape.begin(), result.shape.end());
    check_.flag(checked_.label, op, *result.own, *verdict);
  }
}

void KernelCheck::check_chance() {
  const auto operands = replay_.operands();
  const auto& uniform = check_.shadow_.last_uniform;
  const auto is_drawn = [&](const Operand& each) {
    return intercept::storage_of(each.tensor) == uniform->_unsafe_get_target();
  };
  if (!replay_.op().is(Family::kCompares) || replay_.op().writes || !uniform ||
      std::ranges::count_if(operands, is_drawn) != 1)
    return;
  const std::size_t side = is_drawn(operands[0]) ? 0 : 1;
  const at::Tensor& drawn = operands[side].tensor;
  const at::Tensor& happened = checked_.results[0];
  if (drawn.numel() != happened.numel() || check_.shadow_.twins.peek(drawn) != nullptr)
    return;  // reused, or changed
  const double bound = operands.size() == 1
                           ? replay_.arguments()[1].toScalar().toDouble()
                           : run_.wide[1 - side].to(run_.dtype).clamp(0, 1).mean().item<double>();
  const bool is_below = replay_.op().is(Family::kComparesBelow) == (side == 0);
  const Precision& precision = compare::precision_of(drawn.scalar_type());
  if (const auto verdict = rules::assess_chance(
          is_below ? bound : 1 - bound, happened.sum().item<std::int64_t>(), happened.numel(), precision))
    check_.flag(checked_.label, replay_.op(), precision, *verdict);
}

KernelErrors::Result KernelCheck::observe(const ResultPair& pair) {
  const at::Tensor& real = pair.actual;
  KernelErrors::Result result{pair};
  result.drop_tensors();
  if (pair.sort == ResultPair::Sort::kValues)
    result.shape = at::DimVector(check_.shadow_.samples.shape_of(real));
  result.has_dtypes_constant = constants_ != nullptr;
  result.is_moved_by_noise = is_moved_by_noise_;
  result.wants_own_error = is_sampled_ && !replay_.op().is(Family::kListwise);  // it would copy a whole model
  if (const std::optional<perturb::Quantization>& quantization = run_.quantization) {
    const auto& step = quantization->step;
    if (step && step->result == pair.index)
      result.quantizer = check_.quantizers_.judge(*step, checked_.label, check_.context_.queue.readout());
    result.is_tentative = quantization->is_tentative();
    result.is_range = pair.twin->lineage.role == perturb::Lineage::Role::kRange;
  }
  if (pair.flips.defined()) {
    compare::Readout* readout = check_.context_.queue.readout();
    result.keeps_few_flips = pair.sort == ResultPair::Sort::kPivots || follows_near_ties();
    result.flip_count = compare::Readout::fetch<std::int64_t>(
        readout, pair.flips,
        [](std::span<const double> numbers) { return static_cast<std::int64_t>(numbers[0]); });
    // It cannot wait to learn whether they are near-ties, so the device chooses.
    if (readout != nullptr && !result.keeps_few_flips)
      intercept::overwrite(pair.twin->view_for(real),
                           pair.reference.where(pair.flips.ge(rules::kFewValues), real));
  } else if (pair.sort == ResultPair::Sort::kValues && pair.index == 0) {
    check_repeat(real);
  }
  return result;
}

/// The judge may blame it later, when its operands are gone.
void KernelCheck::study(const rules::ErrorState& state, std::size_t result) const {
  if (!replay_.op().is(Family::kOpaque) || check_.substitutes_ || !state.trail ||
      check_.explained_.contains({checked_.label.op, checked_.label.place}))
    return;
  const rules::Link& link = *state.trail;
  const bool made_infinite = state.cause && state.cause->amplified_at == link.kernel && !state.cause->explain;
  const double came_in = std::max(link.came_in, rules::one_rounding(*link.kernel->precision));
  if (!made_infinite && !(link.error > rules::kAboveFloor * came_in)) return;
  const bool is_own =
      made_infinite ? state.cause->origin == link.kernel : link.own > rules::kMajority * rules::kMajority;
  link.explain = intercept::code_of(replay_.arguments()).study(repeat_, result, is_own ? 0 : came_in);
  if (made_infinite) state.cause->explain = link.explain;
}

/// What a kernel leaves of an uninitialised tensor may be huge, or NaN.
void KernelCheck::leave_out_unwritten(ResultPair& pair) const {
  if (!pair.written || is_uninitialised_.empty() || !is_uninitialised_[*pair.written] ||
      pair.sort != ResultPair::Sort::kValues)
    return;
  const at::Tensor& before = repeat_[*pair.written];
  const auto is_as_before = [&](const at::Tensor& now) {
    return now.eq(before).logical_or_(now.isnan().logical_and_(before.isnan()));
  };
  const at::Tensor unwritten = is_as_before(pair.actual).logical_and_(is_as_before(pair.reference));
  // If it seems to have written nothing, its result has the memory of an earlier and equal one.
  unwritten.logical_and_(unwritten.all().logical_not_());
  pair.measured =
      compare::measure(pair.actual.masked_fill(unwritten, 0), pair.reference.masked_fill(unwritten, 0), {},
                       check_.context_.queue.readout());
}

void KernelCheck::judge_now(ResultPair& pair) {
  if (!pair.twin) return;
  leave_out_unwritten(pair);
  const KernelErrors::Result result = observe(pair);
  errors_.operands.turn_to(pair);
  std::optional<rules::ErrorState> state = errors_.state_of(result);
  if (!state && pair.sort == ResultPair::Sort::kValues)
    check_.accuracy_.is_lower_bound("values outside an operator's domain");
  if (!state) return pair.twin.reset();
  if (rules::Cause* cause = state->cause.get(); cause != nullptr && cause->is_own && !cause->snapshot &&
                                                cause->origin == errors_.kernel_for(result.own))
    cause->snapshot = snapshot();
  study(*state, pair.index);
  check_signs(*state, result);
  if (taped_ != nullptr && state->trail && state->trail->quantizer)
    taped_->format_error = rules::format_error(*state->trail->quantizer);
  KernelErrors::keep(std::move(*state), result, *state_of(*pair.twin));
}

compare::Lazy<Measurement> KernelCheck::judge() {
  const std::array<std::span<ResultPair>, 2> lists{checked_.pairs, checked_.others};
  compare::Readout* readout = check_.context_.queue.readout();
  check_.accuracy_.ran(checked_, run_);
  taped_ = check_.judge_.tape.ran(checked_, run_);
  if (taped_ != nullptr) {
    taped_->constants = constants_;
    errors_.place_on_tape(taped_->site.position);
  }
  if (readout == nullptr) {
    check_chance();
    errors_.begin(replay_.op().writes && checked_.results.size() > 1);
    for (const std::span<ResultPair> list : lists) {
      for (ResultPair& pair : list) judge_now(pair);
    }
    return errors_.measurement();
  }
  errors_.operands.measure_ahead(*readout, [&](std::size_t i) { return errors_.inputs()[i].has_state(); });
  std::vector<std::pair<KernelErrors::Result, std::shared_ptr<rules::ErrorState>>> results;
  for (const std::span<ResultPair> list : lists) {
    for (ResultPair& pair : list) {
      leave_out_unwritten(pair);
      if (pair.twin) results.emplace_back(observe(pair), state_of(*pair.twin));
    }
  }
  return compare::Lazy<Measurement>([errors = std::move(errors_), results = std::move(results)]() mutable {
    errors.conclude(results);
    return errors.measurement();
  });
}

}  // namespace freebench::handlers
