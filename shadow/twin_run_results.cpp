// After the real call: running the twin, and tracing and storing its results.
#include <algorithm>

#include "compare/tolerance.h"
#include "intercept/tensors.h"
#include "report/measurement.h"
#include "shadow/conventions.h"
#include "shadow/follow.h"
#include "shadow/twin_run.h"

namespace freebench::shadow {
namespace {

using intercept::Family;
using Use = intercept::Argument::Use;

/// A few near-ties flip in any run. With fewer flips than this, the twin takes the program's choices.
constexpr std::int64_t kLeastFlips = 8;
/// Two runs in float32 may differ by this much through the order of atomic additions, and nobody minds.
constexpr double kLeastVariation = 1e-4;
bool covers_storage(const at::Tensor& tensor) { return tensor.nbytes() >= tensor.storage().nbytes(); }

}  // namespace

std::vector<at::Tensor> TwinRun::run_twin(const std::vector<at::Tensor>& results) const {
  if (auto masked = with_programs_mask(replay_, wide_, results)) return std::move(*masked);
  std::vector<at::Tensor> twins;
  try {
    twins = replay_.run(wide_, {.widen_to = dtype_});
  } catch (const c10::Error&) {
    const auto differs = [](const Input& input) { return input.trace && input.trace->decision; };
    if (std::ranges::any_of(inputs_, differs))
      throw Skipped{Skip::kOutsideDomain};  // of the twin's own indices
    throw;
  }
  if (twins.size() != results.size()) throw Skipped{Skip::kOtherShape};
  for (std::size_t i = 0; i < twins.size(); ++i) {
    const bool is_measured = results[i].defined() && twins[i].defined() && results[i].is_floating_point() &&
                             (i == 0 || !replay_.op().is(Family::kFirstResultOnly));
    if (is_measured && twins[i].sizes() != results[i].sizes()) throw Skipped{Skip::kOtherShape};
  }
  align_signs(replay_.op(), results, twins);
  if (!noisy_.empty() && !twins.empty() && twins[0].defined() && twins[0].is_floating_point()) {
    std::vector<at::Tensor> shaken = replay_.run(noisy_, {.widen_to = dtype_});
    if (shaken[0].sizes() != twins[0].sizes()) return twins;
    align_signs(replay_.op(), results, shaken);
    // If a few roundings of the inputs move the result this far, the moved one is as good a twin.
    const compare::Distance moved = compare::distance(shaken[0], twins[0]);
    const double limit = compare::kLeastTolerance * compare::chance_shrinking(moved.count);
    if (moved.reference > 0 && moved.relative() > limit && compare::mismatches(moved.non_finite) == 0 &&
        (replay_.op().is(Family::kSolvers) || replay_.op().custom || moved.relative() < 0.1)) {
      return shaken;
    }
  }
  return twins;
}

std::shared_ptr<const Recording> TwinRun::record() const {
  if (shadow_.fixes || replay_.operands().empty()) return nullptr;
  if (!replay_.op().writes) return shadow_.reproducers.record(named_.label, replay_);
  if (repeat_.empty()) return nullptr;  // only a sampled call has kept what it overwrote
  intercept::Replay as_it_was = replay_;
  for (std::size_t i = 0; i < repeat_.size(); ++i) as_it_was.operands()[i].tensor = repeat_[i];
  return shadow_.reproducers.record(named_.label, as_it_was);
}

bool TwinRun::varies(const at::Tensor& result) {
  if (repeat_.empty()) return false;
  std::vector<at::Tensor> operands = repeat_;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (replay_.operands()[i].is_written()) operands[i] = intercept::copy_of(operands[i]);
  }
  const at::Tensor again = replay_.run(operands, {}).at(0);
  if (!again.defined() || again.sizes() != result.sizes()) return false;
  const double variation = compare::distance(result, again).relative();
  if (variation == 0) return false;
  const double limit = shadow_.tape.chosen_tolerance(*kernel_).value_or(
      std::max(compare::one_rounding(*kernel_->precision), kLeastVariation));
  if (variation <= limit) return false;
  shadow_.tape.add(
      {.kind = Kind::kNondeterministic,
       .origin = kernel_,
       .grew = kernel_,
       .error = variation,
       .shape = result.sizes().vec(),
       .evidence = "A repeat on the same inputs and random state differs by " + brief(variation) + '.',
       .recording = record(),
       .reached = {"result"},
       .effect = variation,
       .limit = limit});
  return true;
}

TwinRun::Traces TwinRun::traces_for(std::size_t result) const {
  Traces traces;
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    const bool stands_alone =
        inputs_[i].position == 0 && (i + 1 == inputs_.size() || inputs_[i + 1].position == 0);
    const bool feeds_it = list_size_ == 0 || stands_alone || inputs_[i].position == result % list_size_;
    if (const std::optional<Trace>& trace = inputs_[i].trace; trace && feeds_it) traces.push_back(&*trace);
  }
  return traces;
}

const TwinRun::Input* TwinRun::moved_input(std::size_t result, std::optional<std::size_t> written) const {
  if (inputs_.empty()) return nullptr;
  if (!written) return &inputs_[list_size_ == 0 ? 0 : result % list_size_];
  if (!replay_.op().is(Family::kOverwrites)) return &inputs_[*written];
  // A copy continues an update only if its source was computed from its target; a master weight's was not.
  const std::size_t source = *written + std::max<std::size_t>(list_size_, 1);
  if (source >= inputs_.size() || !inputs_[source].update) return nullptr;
  const c10::StorageImpl* target = intercept::storage_of(replay_.operands()[*written].tensor);
  return inputs_[source].update->source._unsafe_get_target() == target ? &inputs_[source] : nullptr;
}

std::optional<Trace> TwinRun::follow_floating(Observation seen, std::optional<std::size_t> written) {
  seen.distance = compare::distance(seen.real, seen.twin);
  // The twin went over an edge that the program did not, so it is no guide from here on.
  if (seen.distance.non_finite.reference_only > 0 && !shadow_.fixes) return std::nullopt;
  seen.earlier_norm =
      shadow_.history.note(*kernel_, seen.index, seen.distance.count, seen.distance.reference);
  if (seen.index == 0) seen.varies = varies(seen.real);
  if (!real_before_.empty() && seen.index == 0) {
    seen.absorbs = Shortfall(real_before_, sample_of(seen.real), twin_before_, sample_of(seen.twin)).share() >
                   kAbsorbedShare;
  }
  Trace trace = follow(seen, shadow_.tape);
  // An error that matters only after later calls have raised it would not show in a replay.
  if (trace.cause && trace.cause->is_own && trace.cause->origin == kernel_ && !trace.cause->recording &&
      trace.cause->error > shadow_.tape.tolerance(trace))
    trace.cause->recording = record();
  const double came_in = seen.inputs.empty() ? 0 : std::ranges::max(seen.inputs, {}, &Trace::error)->error;
  measured_.include(measurement_of(seen.distance, trace.reported_error(), came_in,
                                   compare::precision_of(seen.real.scalar_type()), *kernel_->precision));
  if (trace.is_noise) measured_.bias = 0;
  // A forward rounding that spoils the gradient of an activation is on the way to the loss, even if the
  // larger gradients that share its weight's tensor later hide it.
  const auto is_gradient = [](const Input& input) { return input.twin && input.twin->is_gradient; };
  if (trace.cause && trace.cause->kind == Kind::kRounding &&
      trace.cause->grew->label.stage == Stage::kForward && trace.is_finite() &&
      trace.count >= compare::kBlock && std::ranges::any_of(inputs_, is_gradient)) {
    shadow_.tape.reach(trace, "gradient");
  }
  if (const Input* moved = moved_input(seen.index, written); moved != nullptr && moved->update) {
    trace.update = moved->update;
    const Trace before = moved->trace.value_or(Trace());
    const double added = (trace.absolute * trace.absolute) - (before.absolute * before.absolute);
    trace.moved_at = added > before.moved_error ? kernel_ : before.moved_at;
    trace.moved_error = std::max(added, before.moved_error);
  }
  return trace;
}

std::optional<Trace> TwinRun::follow_integers(const at::Tensor& real, const at::Tensor& twin,
                                              std::size_t result) const {
  const Traces traces = traces_for(result);
  if (twin.scalar_type() != real.scalar_type() || real.equal(twin)) return std::nullopt;
  if (real.scalar_type() == at::kInt && replay_.op().is(Family::kSolvers)) return Trace();
  if (traces.empty() || is_backward()) return std::nullopt;
  const auto flips = real.ne(twin).sum().item<std::int64_t>();
  const bool continues =
      std::ranges::any_of(traces, [](const Trace* input) { return input->decision != nullptr; });
  if (flips < kLeastFlips && !continues) return std::nullopt;
  // An index beyond what the program had could fail a device's assertion, which ends the program.
  if (!real.is_cpu() && real.scalar_type() != at::kBool) twin.clamp_(real.min(), real.max());
  return follow_decision(kernel_, traces, static_cast<double>(flips) / static_cast<double>(real.numel()));
}

void TwinRun::store(const at::Tensor& real, const at::Tensor& values, Trace trace,
                    std::optional<std::size_t> written, bool is_internal) {
  TwinRef twin = written ? inputs_[*written].twin : nullptr;
  if (!twin) {
    const bool is_own =
        std::ranges::none_of(wide_, [&](const at::Tensor& operand) { return operand.is_alias_of(values); });
    const at::ScalarType dtype =
        real.is_floating_point() ? c10::promoteTypes(real.scalar_type(), dtype_) : real.scalar_type();
    twin = shadow_.twins.put(real, values, dtype, is_own || written.has_value());
    twin->is_internal = is_internal && !written;
  }
  if (shadow_.fixes) intercept::overwrite(real, values);
  Twins::seal(*twin, real);
  twin->is_gradient = is_backward();
  twin->is_loss = !is_backward() && real.numel() == 1 && real.requires_grad() && !twin->is_state;
  // A storage has one trace. After a write to a part of it, that is the worse of the old and the new.
  const Trace& old = twin->trace;
  const auto gravity = [](const Trace& each) {
    return std::tuple(each.cause != nullptr, !each.is_finite(), each.absolute);
  };
  if (!covers_storage(real)) {
    const bool has_nan = old.has_nan || trace.has_nan;
    const bool has_infinity = old.has_infinity || trace.has_infinity;
    const double ordinary = std::max(old.ordinary, trace.ordinary);
    if (gravity(old) > gravity(trace)) trace = old;
    trace.has_nan = has_nan;
    trace.has_infinity = has_infinity;
    trace.ordinary = ordinary;
  }
  twin->trace = std::move(trace);
}

void TwinRun::name_kernel_for(const at::Tensor& result) {
  if (const compare::Precision* precision = compare::find_precision(result.scalar_type())) {
    const std::optional<at::ScalarType> lowered = replay_.hidden_autocast();
    named_.precision = lowered ? compare::coarser(precision, compare::find_precision(*lowered)) : precision;
  }
  if (kernel_ && kernel_->precision == named_.precision) return;
  kernel_ = std::make_shared<const Kernel>(named_);
}

std::optional<Trace> TwinRun::trace_of(const at::Tensor& real, const at::Tensor& twin, std::size_t result,
                                       std::optional<std::size_t> written) {
  if (!twin.defined() || twin.sizes() != real.sizes()) return std::nullopt;
  name_kernel_for(real);
  if (!real.is_floating_point()) {
    if (!shadow_.fixes) return follow_integers(real, twin, result);
    const bool is_workspace = real.scalar_type() == at::kByte;
    if (twin.scalar_type() == real.scalar_type() && !is_workspace) intercept::overwrite(real, twin);
    return std::nullopt;
  }
  if (result > 0 && replay_.op().is(Family::kFirstResultOnly)) return statistic_;
  const Traces traces = traces_for(result);
  std::optional<Trace> trace = follow_floating({.kernel = kernel_,
                                                .replay = replay_,
                                                .wide = wide_,
                                                .inputs = traces,
                                                .real = real,
                                                .twin = twin,
                                                .index = result},
                                               written);
  if (trace && result == 0) statistic_ = {.ordinary = trace->ordinary, .precision = trace->precision};
  return trace;
}

Measurement TwinRun::finish(const intercept::Call& call, Finishing how) {
  const std::vector<at::Tensor> results = replay_.finish(call);
  if (replay_.obstacle()) throw Skipped{*replay_.obstacle()};
  const std::vector<at::Tensor> twins = run_twin(results);
  const auto operands = replay_.operands();
  c10::SmallVector<std::size_t, 4> targets;  // the operand that each of the first results is
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (operands[i].is_written() && operands[i].argument->use != Use::kHiddenWrite) targets.push_back(i);
  }

  for (std::size_t i = 0; i < results.size(); ++i) {
    const at::Tensor& real = results[i];
    const auto written = i < targets.size() ? std::optional(targets[i]) : std::nullopt;
    if (!real.defined() || real.numel() == 0 || (!written && !replay_.is_new(real))) continue;
    const bool is_wanted = !how.only_weights || shadow_.updates.has_owner(real);
    if (std::optional<Trace> trace = is_wanted ? trace_of(real, twins[i], i, written) : std::nullopt) {
      store(real, twins[i], std::move(*trace), written, how.is_internal);
    } else {
      shadow_.twins.drop(real);
    }
  }
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (operands[i].argument->use == Use::kHiddenWrite && inputs_[i].twin)
      store(operands[i].tensor, wide_[i], statistic_, i, false);
  }
  if (measured_.dtype.empty())
    measured_ = {.dtype = named_.precision->name, .roundoff = named_.precision->roundoff};
  return measured_;
}

}  // namespace freebench::shadow
