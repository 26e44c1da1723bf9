#include "handlers/check.h"

#include "common/patterns.h"
#include "compare/precision.h"
#include "compare/range.h"
#include "handlers/twin_check/twin_check.h"

namespace freebench::handlers {
namespace {

const bool kCheck = add_handler("check", {.traits = {.only_checks = true}, .make = make_check});

}  // namespace

std::unique_ptr<Handler> make_check(Context& context, perturb::Runner& runner) {
  if (auto* shadow = dynamic_cast<perturb::Shadow*>(&runner))
    return std::make_unique<TwinCheck>(context, *shadow);
  return make<CallCheck>(context, runner);
}

void measure(Trial& trial, bool for_ratio, compare::Readout* readout) {
  for (ResultPair& pair : trial.pairs) {
    compare::PairWanted wanted{.scaled_error = for_ratio && trial.expectation == Expectation::kReference};
    if (for_ratio && !wanted.scaled_error)
      wanted.ratio_floor =
          rules::ratio_floor(trial.label.stage, compare::precision_of(pair.reference.scalar_type()));
    pair.measured = compare::measure(pair.actual, pair.reference, wanted, readout);
  }
}

MeasuredCall::MeasuredCall(const Trial& from, bool keep_tensors)
    : trial(keep_tensors ? &from : nullptr),
      label(from.label),
      op(&from.replay->op()),
      expectation(from.expectation),
      precision(from.precision),
      rounds_inputs(from.replay->autocast().has_value()),
      changes(from.changes) {
  for (const ResultPair& pair : from.pairs)
    results.push_back({pair.index, pair.input, pair.measured,
                       &compare::precision_of(pair.actual.scalar_type()),
                       at::DimVector(pair.actual.sizes())});
}

rules::Comparison MeasuredCall::comparison(const Result& result) const {
  rules::Comparison made{*op, label.stage, expectation, *precision, *result.precision, *result.measured};
  made.rounds_inputs = rounds_inputs;
  for (const perturb::Altered& each : changes)
    made.perturbation = std::max(made.perturbation, rules::finite_error(each.change->distance));
  for (const Result& other : op->is(Family::kListwise) ? std::span<const Result>() : results) {
    const Distance& each = other.measured->distance;
    if (&other != &result && each.count > 0)
      made.typical_beside =
          std::max(made.typical_beside, each.reference / std::sqrt(static_cast<double>(each.count)));
  }
  made.is_mostly_underflow = [this, &result] {
    const ResultPair pair = trial != nullptr ? trial->pairs[&result - results.data()] : ResultPair();
    return compare::is_mostly_underflow(result.measured->distance, pair.actual, pair.reference);
  };
  return made;
}

CallCheck::CallCheck(Context& context, perturb::Runner& runner)
    : Handler(context, runner),
      by_ratio_(context.options.criterion == "ratio" || !context.options.limits.empty()) {
  const std::string& file = context.options.limits;
  if (file.empty()) return;
  try {
    for (const LearntLimit& each : read_report(file).limits)
      limits_[{each.api, each.stage, each.dtype}] = each;
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(std::string("limits: ") + error.what());
  }
  if (limits_.empty())
    throw std::invalid_argument("limits: '" + file + "' holds no limits; name a run with handler preheat");
}

compare::Lazy<Measurement> CallCheck::handle(Trial& trial) {
  if (!context_.queue.defers()) return judge(MeasuredCall(trial, /*keep_tensors=*/true));
  return compare::Lazy<Measurement>([this, call = MeasuredCall(trial, /*keep_tensors=*/false)] {
    if (std::ranges::any_of(call.changes, &perturb::Altered::was_too_small))
      throw Skipped{Skip::kNothingToPerturb};
    return judge(call);
  });
}

Measurement CallCheck::judge(const MeasuredCall& call) {
  const std::optional<double> tolerance = tolerance_for(context_.options.tolerance, *call.label.op);
  if (!by_ratio_)
    return judge(call, [&](const rules::Comparison& each) { return assess_calibrated(each, tolerance); });
  const auto learnt = limits_.empty() ? limits_.end() : limits_.find(key_of(call));
  std::optional<double> limit = learnt == limits_.end() ? std::nullopt : std::optional(learnt->second.limit);
  if (tolerance) limit = 1 + *tolerance;
  return judge(call, [&](const rules::Comparison& each) { return assess_ratio(each, limit); });
}

Measurement CallCheck::judge(const MeasuredCall& call,
                             c10::function_ref<rules::Assessment(const rules::Comparison&)> assess) {
  Measurement measured{.dtype = call.precision->name, .roundoff = call.precision->roundoff};
  std::vector<Verdict> verdicts;
  for (const MeasuredCall::Result& result : call.results) {
    const rules::Comparison comparison = call.comparison(result);
    rules::Assessment assessment = assess(comparison);
    measured.include(measurement_of(result.measured->distance, assessment.error, comparison.perturbation,
                                    *result.precision, *call.precision));
    if (!assessment.verdict) continue;
    Verdict& verdict = verdicts.emplace_back(std::move(*assessment.verdict));
    verdict.dtype = call.precision->name;
    verdict.shape.assign(result.shape.begin(), result.shape.end());
    verdict.index = result.index;
    verdict.input = result.input;
    if (!result.input.empty()) verdict.evidence.insert(0, "Gradient of " + result.input + ". ");
    if (const Trial* trial = call.trial)
      verdict.record = [this, trial](const Label& located) {
        return context_.reproducers.record(located, *trial->replay, trial->cotangents);
      };
  }
  if (!verdicts.empty()) context_.report.flag(call.label, verdicts);
  return measured;
}

}  // namespace freebench::handlers
