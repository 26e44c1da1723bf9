#include "handlers/check.h"

#include "common/patterns.h"
#include "compare/measures.h"
#include "compare/precision.h"

namespace freebench::handlers {
namespace {

const bool kCheck = add_handler("check", {.traits = {.only_checks = true}});

}  // namespace

void measure(CheckedCall& checked, compare::DeferredQueue& queue, bool for_ratio) {
  compare::Readout* readout = queue.readout();
  const auto describe = [&](ResultPair& pair) {
    pair.own = pair.reference.is_floating_point() ? &compare::format_of(pair.actual.scalar_type()) : nullptr;
    pair.wide = compare::find_precision(pair.reference.scalar_type());
    pair.shape.assign(pair.actual.sizes().begin(), pair.actual.sizes().end());
    const bool is_rows = pair.written == 0 && checked.replay->rows() != nullptr;
    pair.covers_storage = !is_rows && pair.actual.nbytes() >= pair.actual.storage().nbytes();
  };
  std::ranges::for_each(checked.others, describe);
  compare::Readout::together(readout, [&] {
    for (ResultPair& pair : checked.pairs) {
      describe(pair);
      compare::PairWanted wanted{.scaled_error = for_ratio && checked.expectation == Expectation::kReference};
      if (for_ratio && !wanted.scaled_error)
        wanted.ratio_floor = rules::ratio_floor(checked.label.stage, *pair.wide);
      pair.measured = compare::measure(pair.actual, pair.reference, wanted, readout);
    }
  });
}

rules::Comparison CallCheck::comparison(const CheckedCall& call, const ResultPair& result) {
  rules::Comparison made{*call.op,        call.label.stage, call.expectation,
                         *call.precision, *result.own,      *result.measured};
  made.rounds_inputs = call.is_autocast;
  made.adds_in_any_order = call.adds_in_any_order;
  for (const perturb::Altered& each : call.changes)
    made.perturbation = std::max(made.perturbation, rules::finite_error(each.change->distance));
  for (const ResultPair& other :
       call.op->is(Family::kListwise) ? std::span<const ResultPair>() : call.pairs) {
    const Distance& each = other.measured->distance;
    if (&other != &result && each.count > 0)
      made.typical_beside =
          std::max(made.typical_beside, each.reference / std::sqrt(static_cast<double>(each.count)));
  }
  made.is_mostly_underflow = [&] {
    return compare::is_mostly_underflow(result.measured->distance, result.actual, result.reference);
  };
  return made;
}

CallCheck::CallCheck(Context& context)
    : Handler(context), by_ratio_(context.options.criterion == "ratio" || !context.options.limits.empty()) {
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

compare::Lazy<Measurement> CallCheck::handle(CheckedCall& checked) {
  measure(checked, context_.queue, by_ratio_);
  if (!context_.queue.defers()) return judge(checked);
  CheckedCall kept{.label = checked.label,
                   .op = checked.op,
                   .precision = checked.precision,
                   .is_autocast = checked.is_autocast,
                   .adds_in_any_order = checked.adds_in_any_order,
                   .expectation = checked.expectation,
                   .pairs = checked.pairs,
                   .changes = checked.changes};
  std::ranges::for_each(kept.pairs, &ResultPair::drop_tensors);
  return compare::Lazy<Measurement>([this, call = std::move(kept)] {
    if (std::ranges::any_of(call.changes, &perturb::Altered::was_too_small))
      throw Skipped{Skip::kNothingToPerturb};
    return judge(call);
  });
}

Measurement CallCheck::judge(const CheckedCall& call) {
  const std::optional<double> tolerance = tolerance_for(context_.options.tolerance, *call.label.op);
  if (!by_ratio_)
    return judge(call, [&](const rules::Comparison& each) { return assess_calibrated(each, tolerance); });
  const auto learnt = limits_.empty() ? limits_.end() : limits_.find(key_of(call));
  std::optional<double> limit = learnt == limits_.end() ? std::nullopt : std::optional(learnt->second.limit);
  if (tolerance) limit = 1 + *tolerance;
  return judge(call, [&](const rules::Comparison& each) { return assess_ratio(each, limit); });
}

Measurement CallCheck::judge(const CheckedCall& call,
                             c10::function_ref<rules::Assessment(const rules::Comparison&)> assess) {
  Measurement measured{.dtype = call.precision->name, .roundoff = call.precision->roundoff};
  std::vector<Verdict> verdicts;
  for (const ResultPair& result : call.pairs) {
    const rules::Comparison compared = comparison(call, result);
    rules::Assessment assessment = assess(compared);
    measured.include(measurement_of(result.measured->distance, assessment.error, compared.perturbation,
                                    *result.own, *call.precision));
    if (!assessment.verdict) continue;
    Verdict& verdict = verdicts.emplace_back(std::move(*assessment.verdict));
    verdict.dtype = call.precision->name;
    verdict.shape.assign(result.shape.begin(), result.shape.end());
    verdict.index = result.index;
    verdict.input = result.input;
    if (!result.input.empty()) verdict.evidence.insert(0, "Gradient of " + result.input + ". ");
    if (call.replay != nullptr)
      verdict.record = [&](const Label& located) {
        return context_.reproducers.record(located, *call.replay, call.cotangents);
      };
  }
  if (!verdicts.empty()) context_.report.flag(call.label, verdicts);
  return measured;
}

}  // namespace freebench::handlers
