#include "handlers/twin_check/kernel_errors.h"

#include <c10/util/accumulate.h>

#include <algorithm>

#include "compare/precision.h"
#include "rules/propagation.h"
#include "rules/trail.h"

namespace freebench::handlers {

using Sort = perturb::ResultPair::Sort;
using Status = rules::ErrorState::Status;

void KernelErrors::add(Input input, bool begins_argument) {
  if (begins_argument) arguments_.push_back(inputs_.size());
  inputs_.push_back(std::move(input));
  if (named_.op->is(Family::kListwise)) list_size_ = std::max(list_size_, inputs_.size() - arguments_.back());
}

const rules::KernelRef& KernelErrors::kernel_for(const Precision* own) {
  if (own != nullptr) named_.precision = coarser(own, hidden_);
  if (!kernel_ || kernel_->precision != named_.precision)
    kernel_ = std::make_shared<const rules::Kernel>(named_);
  return kernel_;
}

void KernelErrors::begin(bool keep_inputs) {
  if (keep_inputs) kept_.reserve(inputs_.size());
  for (const Input& input : inputs_) {
    const rules::ErrorState* state =
        input.has_state() && input.state->status != Status::kSame ? input.state.get() : nullptr;
    states_.push_back(state != nullptr && keep_inputs ? &kept_.emplace_back(*state) : state);
  }
}

KernelErrors::States KernelErrors::states_for(std::size_t result) const {
  States states;
  for (std::size_t argument = 0; argument < arguments_.size(); ++argument) {
    std::size_t first = arguments_[argument];
    std::size_t end = argument + 1 < arguments_.size() ? arguments_[argument + 1] : inputs_.size();
    if (list_size_ > 0 && end - first > 1) {
      first += result % list_size_;
      end = std::min(end, first + 1);
    }
    for (; first < end; ++first) {
      if (states_[first] != nullptr) states.push_back(states_[first]);
    }
  }
  return states;
}

std::shared_ptr<const Update> KernelErrors::update_of(std::size_t input) const {
  const rules::ErrorState* state = states_[input] != nullptr ? states_[input] : inputs_[input].state.get();
  return state != nullptr ? state->update : inputs_[input].update;
}

std::optional<std::size_t> KernelErrors::moved_input(const Result& result) const {
  if (inputs_.empty()) return std::nullopt;
  if (!result.written) return list_size_ == 0 ? 0 : result.index % list_size_;
  if (!named_.op->is(Family::kOverwrites)) return result.written;
  // A copy continues an update only if its source was computed from its target; a master weight's was not.
  const std::size_t source = *result.written + std::max<std::size_t>(list_size_, 1);
  const std::shared_ptr<const Update> update = source < inputs_.size() ? update_of(source) : nullptr;
  if (!update || update->source._unsafe_get_target() != inputs_[*result.written].storage) return std::nullopt;
  return source;
}

namespace {

/// A quantizer takes its inputs as they were before their rounding. Returns that state for a tentative
/// result.
std::shared_ptr<const rules::ErrorState> undo_rounding(std::span<const rules::ErrorState*> inputs,
                                                       bool is_tentative, bool quantizes) {
  std::shared_ptr<const rules::ErrorState> unrounded;
  for (const rules::ErrorState*& input : inputs) {
    if (is_tentative && input->unrounded) unrounded = input->unrounded;
    if (quantizes && input->unrounded) input = input->unrounded.get();
  }
  if (!is_tentative || unrounded) return unrounded;
  return std::make_shared<rules::ErrorState>(inputs.empty() ? rules::ErrorState() : *inputs[0]);
}

}  // namespace

/// It takes another wide run, so it is measured on a sample of calls, and where the error has risen steeply.
std::optional<Distance> KernelErrors::own_error_of(const Result& result, const States& inputs) const {
  const Distance& distance = result.measured->distance;
  const auto is_exact = [](const rules::ErrorState* input) {
    return input->error == 0 && input->is_finite();
  };
  if (std::ranges::all_of(inputs, is_exact) || keeps_lost_twins_) return distance;
  const double error = rules::finite_error(distance.of_whole());
  const bool has_risen =
      error > rules::default_tolerance(*kernel_->precision) &&
      error > rules::kAboveFloor * std::ranges::max(inputs, {}, &rules::ErrorState::error)->error;
  return !result.quantizer && (result.wants_own_error || has_risen) ? operands.on_real_inputs()
                                                                    : std::nullopt;
}

void KernelErrors::follow_update(const Result& result, rules::ErrorState& state) const {
  const std::optional<std::size_t> moved = moved_input(result);
  state.update = moved ? update_of(*moved) : nullptr;
  if (!moved || !state.update) return;
  static const rules::ErrorState exact;
  const rules::ErrorState& before = states_[*moved] != nullptr ? *states_[*moved] : exact;
  const double added = (state.absolute * state.absolute) - (before.absolute * before.absolute);
  state.moved_at = added > before.moved_error ? kernel_ : before.moved_at;
  state.moved_error = std::max(added, before.moved_error);
  const bool is_stuck = rules::can_never_move(rate, *result.own) && state.absolute > 0;
  state.stuck_at = is_stuck ? kernel_ : before.stuck_at;
  state.stuck_rate = is_stuck ? rate : before.stuck_rate;
}

std::optional<rules::ErrorState> KernelErrors::state_of_values(const Result& result) {
  const Distance& distance = result.measured->distance;
  // A twin that went over an edge where the program did not is no guide, unless to the program's own NaNs.
  const NonFinite& counts = distance.non_finite;
  if (counts.reference_only > 0 && counts.nan + counts.infinite + counts.shared_nan == 0 &&
      !keeps_lost_twins_)
    return std::nullopt;
  States inputs = states_for(result.index);
  std::optional<rules::Quantizer> quantizer;
  std::shared_ptr<const rules::ErrorState> unrounded =
      undo_rounding(inputs, result.is_tentative, static_cast<bool>(result.quantizer));
  if (result.quantizer) {
    const QuantizerCheck::Judged& judged = **result.quantizer;
    rules::Kernel blamed = *kernel_for(judged.format);
    blamed.label = judged.blamed.value_or(blamed.label);
    quantizer.emplace(judged.quantizer).kernel =
        judged.blamed ? std::make_shared<const rules::Kernel>(blamed) : kernel_;
    // It is of the values without their zero point.
    if (const double error = distance.of_whole().relative(); error < quantizer->error)
      quantizer->explained *= error / quantizer->error;
  }
  const std::optional<Distance> own_error = own_error_of(result, inputs);
  const Precision* wide = result.wide;
  for (const rules::ErrorState* input : inputs) wide = coarser(wide, input->wide);
  rules::ErrorState state = rules::propagate({.kernel = kernel_,
                                              .experiments = operands,
                                              .inputs = inputs,
                                              .shape = result.shape,
                                              .own = *result.own,
                                              .wide = *wide,
                                              .distance = distance,
                                              .result = result.index,
                                              .own_error = own_error ? &*own_error : nullptr,
                                              .is_moved_by_noise = result.is_moved_by_noise,
                                              .quantizer = quantizer ? &*quantizer : nullptr,
                                              .is_range = result.is_range},
                                             *pending_);
  state.unrounded = std::move(unrounded);
  state.has_dtypes_constant = state.has_dtypes_constant || result.has_dtypes_constant;
  const bool is_zero = state.trail->of_zero > rules::kMajority;
  Measurement measured = measurement_of(distance,
                                        state.is_wrongly_infinite() ? HUGE_VAL
                                        : is_zero                   ? 0
                                                                    : state.error,
                                        state.trail->came_in, *result.own, *kernel_->precision);
  measured.moved = measured.error;
  if (is_zero) measured.bias = 0;
  measured.own_error.reset();
  if (own_error)
    measured.own_error = mismatches(own_error->non_finite) > 0 ? HUGE_VAL
                         : is_zero                             ? 0
                                                               : rules::finite_error(own_error->of_whole());
  measured_.include(measured);

  follow_update(result, state);
  if (result.index == 0) std::tie(first_precision_, first_wide_) = std::tie(state.precision, wide);
  return state;
}

std::optional<rules::ErrorState> KernelErrors::state_of(const Result& result) {
  kernel_for(result.own);
  if (result.sort == Sort::kValues) return state_of_values(result);
  if (result.sort == Sort::kStatistic)
    return rules::ErrorState{.precision = first_precision_, .wide = first_wide_};
  const std::int64_t flips = *result.flip_count;
  if (flips == 0) return std::nullopt;
  if (result.sort == Sort::kPivots) return rules::ErrorState();
  if (rules::are_near_ties(flips) && !result.keeps_few_flips) return std::nullopt;
  return rules::propagate_decision(
      kernel_, states_for(result.index),
      static_cast<double>(flips) / static_cast<double>(c10::multiply_integers(result.shape)));
}

void KernelErrors::keep(rules::ErrorState state, const Result& result, rules::ErrorState& of_storage) {
  // A storage has one state. After a write to a part of it, that is the worse of the old and the new.
  const auto gravity = [](const rules::ErrorState& each) {
    return std::tuple(each.status == Status::kLost, each.status != Status::kSame, each.cause != nullptr,
                      !each.is_finite(), each.absolute);
  };
  if (!result.covers_storage) {
    const bool has_nan = of_storage.has_nan || state.has_nan;
    const bool has_infinity = of_storage.has_infinity || state.has_infinity;
    const bool has_constant = of_storage.has_dtypes_constant || state.has_dtypes_constant;
    const rules::StorageState non_finite = (state.non_finite.origin ? state : of_storage).non_finite;
    if (gravity(of_storage) > gravity(state)) state = of_storage;
    if (!state.non_finite.origin) state.non_finite = non_finite;
    state.has_nan = has_nan;
    state.has_infinity = has_infinity;
    state.has_dtypes_constant = has_constant;
  }
  of_storage = std::move(state);
}

void KernelErrors::conclude(std::span<const std::pair<Result, std::shared_ptr<rules::ErrorState>>> results) {
  begin(named_.op->writes && results.size() > 1);
  std::optional<Skip> skip;
  for (const auto& [result, of_storage] : results) {
    const States inputs = states_for(result.index);
    const auto* const lost = std::ranges::find(inputs, Status::kLost, &rules::ErrorState::status);
    if (lost != inputs.end()) {
      skip = (*lost)->lost_by;
      keep({.status = Status::kLost, .lost_by = (*lost)->lost_by}, result, *of_storage);
    } else {
      keep(state_of(result).value_or(
               rules::ErrorState{.status = result.own == nullptr ? Status::kSame : Status::kLost}),
           result, *of_storage);
    }
  }
  if (skip) throw Skipped{*skip};
}

Measurement KernelErrors::measurement() const {
  if (!measured_.dtype.empty()) return measured_;
  return {.dtype = named_.precision->name, .roundoff = named_.precision->roundoff};
}

}  // namespace freebench::handlers
