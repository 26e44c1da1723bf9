#include "shadow/judgement.h"

#include <c10/util/accumulate.h>

#include <algorithm>

#include "report/measurement.h"
#include "shadow/follow.h"

namespace freebench::shadow {

using intercept::Family;
using Sort = Judgement::Result::Sort;
using Standing = Trace::Standing;

void Judgement::add(Input input, bool begins_argument) {
  if (begins_argument) arguments_.push_back(inputs_.size());
  inputs_.push_back(std::move(input));
  if (named_.op->is(Family::kListwise)) list_size_ = std::max(list_size_, inputs_.size() - arguments_.back());
}

const KernelRef& Judgement::kernel_for(const compare::Precision* own) {
  if (own != nullptr)
    named_.precision =
        hidden_autocast_ ? compare::coarser(own, compare::find_precision(*hidden_autocast_)) : own;
  if (!kernel_ || kernel_->precision != named_.precision) kernel_ = std::make_shared<const Kernel>(named_);
  return kernel_;
}

void Judgement::begin(bool keep_inputs) {
  if (keep_inputs) kept_.reserve(inputs_.size());
  for (const Input& input : inputs_) {
    const Trace* trace =
        input.is_traced() && input.trace->standing != Standing::kSame ? input.trace.get() : nullptr;
    traces_.push_back(trace != nullptr && keep_inputs ? &kept_.emplace_back(*trace) : trace);
  }
}

Judgement::Traces Judgement::traces_for(std::size_t result) const {
  Traces traces;
  for (std::size_t argument = 0; argument < arguments_.size(); ++argument) {
    std::size_t first = arguments_[argument];
    std::size_t end = argument + 1 < arguments_.size() ? arguments_[argument + 1] : inputs_.size();
    if (list_size_ > 0 && end - first > 1) {
      first += result % list_size_;
      end = std::min(end, first + 1);
    }
    for (; first < end; ++first) {
      if (traces_[first] != nullptr) traces.push_back(traces_[first]);
    }
  }
  return traces;
}

std::shared_ptr<const Update> Judgement::update_of(std::size_t input) const {
  const Trace* trace = traces_[input] != nullptr ? traces_[input] : inputs_[input].trace.get();
  return trace != nullptr ? trace->update : inputs_[input].update;
}

std::optional<std::size_t> Judgement::moved_input(const Result& result) const {
  if (inputs_.empty()) return std::nullopt;
  if (!result.written) return list_size_ == 0 ? 0 : result.index % list_size_;
  if (!named_.op->is(Family::kOverwrites)) return result.written;
  // A copy continues an update only if its source was computed from its target; a master weight's was not.
  const std::size_t source = *result.written + std::max<std::size_t>(list_size_, 1);
  const std::shared_ptr<const Update> update = source < inputs_.size() ? update_of(source) : nullptr;
  if (!update || update->source._unsafe_get_target() != inputs_[*result.written].storage) return std::nullopt;
  return source;
}

std::optional<Trace> Judgement::follow_floating(const Result& result, const Scene* scene) {
  const compare::Distance& distance = result.measured->distance;
  // The twin went over an edge that the program did not, so it is no guide from here on.
  if (distance.non_finite.reference_only > 0 && !shadow_->fixes) return std::nullopt;
  const Traces inputs = traces_for(result.index);
  Trace trace = follow(
      {.kernel = kernel_,
       .operands = operands,
       .inputs = inputs,
       .scene = scene,
       .index = result.index,
       .shape = result.shape,
       .own = *result.own,
       .wide = *result.wide,
       .distance = distance,
       .earlier_norm = shadow_->history.note(*kernel_, result.index, distance.count, distance.reference),
       .absorbs = result.absorbs,
       .varies = result.varies},
      shadow_->tape);
  const double came_in = inputs.empty() ? 0 : std::ranges::max(inputs, {}, &Trace::error)->error;
  measured_.include(
      measurement_of(distance, trace.reported_error(), came_in, *result.own, *kernel_->precision));
  if (trace.is_noise) measured_.bias = 0;

  // A forward rounding that spoils the gradient of an activation is on the way to the loss, even if the
  // larger gradients that share its weight's tensor later hide it.
  if (trace.cause && trace.cause->kind == Kind::kRounding &&
      trace.cause->grew->label.stage == Stage::kForward && trace.is_finite() &&
      trace.count >= compare::kBlock && std::ranges::any_of(inputs_, &Input::is_gradient)) {
    shadow_->tape.reach(trace, "gradient");
  }

  const std::optional<std::size_t> moved = moved_input(result);
  trace.update = moved ? update_of(*moved) : nullptr;
  if (moved && trace.update) {
    static const Trace exact;
    const Trace& before = traces_[*moved] != nullptr ? *traces_[*moved] : exact;
    const double added = (trace.absolute * trace.absolute) - (before.absolute * before.absolute);
    trace.moved_at = added > before.moved_error ? kernel_ : before.moved_at;
    trace.moved_error = std::max(added, before.moved_error);
  }
  if (result.index == 0)
    std::tie(first_ordinary_, first_precision_) = std::pair(trace.ordinary, trace.precision);
  return trace;
}

std::optional<Trace> Judgement::trace_of(const Result& result, const Scene* scene) {
  kernel_for(result.own);
  if (result.sort == Sort::kFloating) return follow_floating(result, scene);
  if (result.sort == Sort::kStatistic)
    return Trace{.ordinary = first_ordinary_, .precision = first_precision_};
  const std::int64_t flips = *result.flips;
  if (flips == 0) return std::nullopt;
  if (result.sort == Sort::kPivots) return Trace();
  if (flips < kLeastFlips && !result.keeps_few_flips) return std::nullopt;
  return follow_decision(
      kernel_, traces_for(result.index),
      static_cast<double>(flips) / static_cast<double>(c10::multiply_integers(result.shape)));
}

void Judgement::keep(Trace trace, const Result& result, Trace& of_storage) {
  // A storage has one trace. After a write to a part of it, that is the worse of the old and the new.
  const auto gravity = [](const Trace& each) {
    return std::tuple(each.standing == Standing::kLost, each.standing != Standing::kSame,
                      each.cause != nullptr, !each.is_finite(), each.absolute);
  };
  if (!result.covers_storage) {
    const bool has_nan = of_storage.has_nan || trace.has_nan;
    const bool has_infinity = of_storage.has_infinity || trace.has_infinity;
    const double ordinary = std::max(of_storage.ordinary, trace.ordinary);
    if (gravity(of_storage) > gravity(trace)) trace = of_storage;
    trace.has_nan = has_nan;
    trace.has_infinity = has_infinity;
    trace.ordinary = ordinary;
  }
  of_storage = std::move(trace);
}

void Judgement::conclude(std::span<const std::pair<Result, std::shared_ptr<Trace>>> results) {
  begin(named_.op->writes && results.size() > 1);
  bool any_is_lost = false;
  for (const auto& [result, of_storage] : results) {
    const bool is_lost = std::ranges::any_of(
        traces_for(result.index), [](const Trace* input) { return input->standing == Standing::kLost; });
    const bool is_same = !is_lost && result.own == nullptr;
    std::optional<Trace> trace = is_lost ? std::nullopt : trace_of(result, nullptr);
    keep(std::move(trace).value_or(Trace{.standing = is_same ? Standing::kSame : Standing::kLost}), result,
         *of_storage);
    any_is_lost = any_is_lost || is_lost;
  }
  if (any_is_lost) throw Skipped{Skip::kOutsideDomain};
}

Measurement Judgement::measurement() const {
  if (!measured_.dtype.empty()) return measured_;
  return {.dtype = named_.precision->name, .roundoff = named_.precision->roundoff};
}

}  // namespace freebench::shadow
