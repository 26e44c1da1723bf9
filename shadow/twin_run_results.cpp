// After the real call: running the twin, and measuring and storing its results.
#include <algorithm>

#include "compare/tolerance.h"
#include "intercept/tensors.h"
#include "shadow/conventions.h"
#include "shadow/twin_run.h"

namespace freebench::shadow {
namespace {

using intercept::Family;
using Use = intercept::Argument::Use;

/// Two runs in float32 may differ by this much through the order of atomic additions, and nobody minds.
constexpr double kLeastVariation = 1e-4;
/// Whether the operand holds integers of its own in its twin.
bool has_own_choices(const TwinRef& twin) { return twin && !c10::isFloatingType(twin->real_dtype); }

}  // namespace

std::vector<at::Tensor> TwinRun::run_twin(const std::vector<at::Tensor>& results) const {
  if (auto masked = with_programs_mask(replay_, wide_, results)) return std::move(*masked);
  std::vector<at::Tensor> twins;
  try {
    twins = replay_.run(wide_, {.widen_to = dtype_});
  } catch (const c10::Error&) {
    if (std::ranges::any_of(twins_, has_own_choices))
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
  if (!replay_.op().writes) return shadow_.reproducers.record(label(), replay_);
  if (repeat_.empty()) return nullptr;  // only a sampled call has kept what it overwrote
  intercept::Replay as_it_was = replay_;
  for (std::size_t i = 0; i < repeat_.size(); ++i) as_it_was.operands()[i].tensor = repeat_[i];
  return shadow_.reproducers.record(label(), as_it_was);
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
  const KernelRef kernel = judgement_.kernel_for(&compare::precision_of(result.scalar_type()));
  const double limit = shadow_.tape.chosen_tolerance(*kernel).value_or(
      std::max(compare::one_rounding(*kernel->precision), kLeastVariation));
  if (variation <= limit) return false;
  shadow_.tape.add(
      {.kind = Kind::kNondeterministic,
       .origin = kernel,
       .grew = kernel,
       .error = variation,
       .shape = result.sizes().vec(),
       .evidence = "A repeat on the same inputs and random state differs by " + brief(variation) + '.',
       .recording = record(),
       .reached = {"result"},
       .effect = variation,
       .limit = limit});
  return true;
}

bool TwinRun::observe_integers(const at::Tensor& real, const at::Tensor& twin, Result& result) {
  if (twin.scalar_type() != real.scalar_type()) return false;
  if (shadow_.fixes) {
    const bool is_workspace = real.scalar_type() == at::kByte;
    if (!is_workspace) intercept::overwrite(real, twin);
    return false;
  }
  const bool is_pivots = real.scalar_type() == at::kInt && replay_.op().is(Family::kSolvers);
  if (!is_pivots &&
      (is_backward() || std::ranges::none_of(judgement_.inputs(), &Judgement::Input::is_traced)))
    return false;
  compare::Readout* readout = shadow_.agenda.readout();
  if (readout == nullptr && real.equal(twin)) return false;
  const at::Tensor flips = real.ne(twin).sum();
  result.sort = is_pivots ? Result::Sort::kPivots : Result::Sort::kChoices;
  result.keeps_few_flips = is_pivots || std::ranges::any_of(twins_, has_own_choices);
  result.flips = compare::Readout::fetch<std::int64_t>(
      readout, flips, [](std::span<const double> numbers) { return static_cast<std::int64_t>(numbers[0]); });
  if (readout != nullptr && !result.keeps_few_flips) twin.copy_(twin.where(flips.ge(kLeastFlips), real));
  // An index beyond what the program had could fail a device's assertion, which ends the program.
  if (!real.is_cpu() && !is_pivots && real.scalar_type() != at::kBool) twin.clamp_(real.min(), real.max());
  return true;
}

bool TwinRun::observe(const at::Tensor& real, const at::Tensor& twin, Result& result) {
  if (!twin.defined() || twin.sizes() != real.sizes()) return false;
  result.shape.assign(real.sizes().begin(), real.sizes().end());
  result.own = compare::find_precision(real.scalar_type());
  if (result.own == nullptr) return observe_integers(real, twin, result);
  if (result.index > 0 && replay_.op().is(Family::kFirstResultOnly)) return true;
  result.sort = Result::Sort::kFloating;
  result.wide = &compare::precision_of(twin.scalar_type());
  result.measured = compare::measure(real, twin, {}, shadow_.agenda.readout());
  if (result.index > 0) return true;
  result.varies = varies(real);
  result.absorbs =
      !real_before_.empty() &&
      Shortfall(real_before_, *sample_of(real), twin_before_, *sample_of(twin)).share() > kAbsorbedShare;
  return true;
}

TwinRef TwinRun::store(const at::Tensor& real, const at::Tensor& values, std::optional<std::size_t> written,
                       bool is_internal) {
  TwinRef twin = written ? twins_[*written] : nullptr;
  if (!twin) {
    const bool is_own = written || std::ranges::none_of(wide_, [&](const at::Tensor& operand) {
                          return intercept::storage_of(operand) == intercept::storage_of(values);
                        });
    const at::ScalarType dtype =
        real.is_floating_point() ? c10::promoteTypes(real.scalar_type(), dtype_) : real.scalar_type();
    twin = shadow_.twins.put(real, values, dtype, is_own);
    twin->is_internal = is_internal && !written;
  }
  if (shadow_.fixes) intercept::overwrite(real, values);
  twin->seal.renew(real);
  twin->is_gradient = is_backward();
  twin->is_loss = !is_backward() && real.numel() == 1 && real.requires_grad() && !twin->is_state;
  return twin;
}

void TwinRun::judge_and_store(const at::Tensor& real, const at::Tensor& twin, Result result,
                              bool is_internal) {
  result.covers_storage = real.nbytes() >= real.storage().nbytes();
  if (shadow_.agenda.defers()) {
    const TwinRef stored = store(real, twin, result.written, is_internal);
    put_off_.emplace_back(std::move(result), stored->trace);
    return;
  }
  const Scene scene{.replay = replay_, .wide = wide_, .real = real, .twin = twin};
  std::optional<Trace> trace = judgement_.trace_of(result, &scene);
  if (!trace) return shadow_.twins.drop(real);
  // An error that matters only after later calls have raised it would not show in a replay.
  if (Cause* cause = trace->cause.get(); cause != nullptr && cause->is_own && !cause->recording &&
                                         cause->origin == judgement_.kernel_for(result.own) &&
                                         cause->error > shadow_.tape.tolerance(*trace))
    cause->recording = record();
  Judgement::keep(std::move(*trace), result, *store(real, twin, result.written, is_internal)->trace);
}

compare::Later<Measurement> TwinRun::finish(const intercept::Call& call, Finishing how) {
  const std::vector<at::Tensor> results = replay_.finish(call);
  if (replay_.obstacle()) throw Skipped{*replay_.obstacle()};
  const std::vector<at::Tensor> twins = run_twin(results);

  const auto operands = replay_.operands();
  c10::SmallVector<std::size_t, 4> targets;  // the operand that each of the first results is
  c10::SmallVector<std::size_t, 4> hidden;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (operands[i].is_written())
      (operands[i].argument->use == Use::kHiddenWrite ? hidden : targets).push_back(i);
  }
  if (compare::Readout* readout = shadow_.agenda.readout()) {
    judgement_.operands.measure_ahead(*readout,
                                      [&](std::size_t i) { return judgement_.inputs()[i].is_traced(); });
  } else {
    judgement_.begin(replay_.op().writes && results.size() > 1);
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    const at::Tensor& real = results[i];
    Result result{.index = i, .written = i < targets.size() ? std::optional(targets[i]) : std::nullopt};
    if (!real.defined() || real.numel() == 0 || (!result.written && !replay_.is_new(real))) continue;
    if ((!how.only_weights || shadow_.updates.has_owner(real)) && observe(real, twins[i], result)) {
      judge_and_store(real, twins[i], std::move(result), how.is_internal);
    } else {
      shadow_.twins.drop(real);
    }
  }
  for (const std::size_t i : hidden) {
    if (twins_[i]) judge_and_store(operands[i].tensor, wide_[i], {.written = i}, /*is_internal=*/false);
  }
  if (!shadow_.agenda.defers()) return judgement_.measurement();
  return compare::Later<Measurement>(
      [judgement = std::move(judgement_), results = std::move(put_off_)]() mutable {
        judgement.conclude(results);
        return judgement.measurement();
      });
}

}  // namespace freebench::shadow
