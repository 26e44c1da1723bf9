#include "common/text.h"
#include "handlers/agreement/agreement.h"
#include "handlers/agreement/traces.h"

namespace freebench::handlers {
namespace {

const compare::ValueTable& table_of(const Trace& trace) {
  if (!trace.values) throw std::logic_error("this trace was made without a table of values");
  return *trace.values;
}

void note_other_bits(Context& context, const Trace& first, const Trace& second, const TracePair& pair,
                     Agreement& agreement) {
  if (!second.other_bits) return;
  const auto& [position, bits, depends_on_batch] = *second.other_bits;
  const rules::Kernel& here = second.kernels[position];
  const rules::Kernel& there = first.kernels[bits.call];
  const std::int64_t sampling = table_of(first).sampling();
  const bool is_one_kernel = here.op->name == there.op->name && here.label.op == there.label.op;
  const std::string evidence = "The first call that rounds the same values differently is " + call_of(here) +
                               ", in " + std::to_string(bits.differing) + " of " +
                               std::to_string(bits.paired) +
                               (sampling > 1 ? " (a sample of 1 in " + std::to_string(sampling) + ')' : "") +
                               (is_one_kernel && here.label.place == there.label.place
                                    ? ". The first run makes the same call"
                                    : ". The first run has them from " + call_of(there)) +
                               (depends_on_batch ? ". Run at both sizes on the same values, this kernel "
                                                   "gives other bits: it is not batch-invariant."
                                                 : ".");
  agreement.remarks.push_back(evidence);
  flag_at(context, second, grad::Difference{position},
          {.kind = Kind::kRounding,
           .error = pair.gap.of_programs,
           .evidence = evidence,
           .path = {step_of("first run", there)},
           .excuse = "the two compute the same mathematics"});
}

/// Returns the tracking gap that explains the twins' gap, or else makes a finding.
std::optional<TrackingGap> locate(Tracer& tracer, const std::array<const Tracer::Program*, 2>& programs,
                                  const Trace& first, const Trace& second, const TracePair& pair) {
  Trace second_again = tracer.trace(
      *programs[1], {.values = compare::ValueTable(), .tape = grad::Tape(grad::Tape::Use::kSweep)});
  std::optional<grad::Difference> in_second;
  tracer.exclusively([&] {
    require_repeat(second, second_again, pair.gap, "second");
    in_second = leaves_at(second_again, first, std::array{&table_of(first)});
    if (second_again.tape) second_again.tape.emplace(grad::Tape::Use::kSweep);
  });
  Trace first_again = tracer.trace(*programs[0], {.tape = grad::Tape(grad::Tape::Use::kSweep)});
  std::optional<grad::Difference> in_first;
  tracer.exclusively([&] {
    require_repeat(first, first_again, pair.gap, "first");
    in_first = leaves_at(first_again, second, std::array{&table_of(second_again)});
  });
  for (const TrackingGap* untracked :
       {tracking_gap_in(second_again, first_again, in_second, pair.gap.of_twins),
        tracking_gap_in(first_again, second_again, in_first, pair.gap.of_twins)}) {
    if (untracked != nullptr) return *untracked;
  }
  const bool blames_first = !in_second && (in_first || (first_again.first_nan && !second_again.first_nan));
  const std::optional<grad::Difference>& blamed = blames_first ? in_first : in_second;
  Verdict verdict{.kind = Kind::kMismatch, .error = pair.gap.of_twins, .limit = pair.least};
  if (blamed) {
    verdict.evidence = std::string("Here the ") + (blames_first ? "first" : "second") +
                       " run begins to compute something else: " + percent(blamed->share) +
                       " of this call's values affect the result, and occur nowhere in the other run.";
  }
  if (in_first && in_second) {
    const rules::Kernel& there = first_again.kernels[in_first->position];
    verdict.evidence += " In the first run, the difference begins with " + call_of(there) + '.';
    verdict.path = {step_of("first run", there)};
  }
  flag_at(tracer.context(), blames_first ? first_again : second_again, blamed, std::move(verdict));
  return std::nullopt;
}

}  // namespace

void same(Tracer& tracer, const Tracer::Program& first, const Tracer::Program& second) {
  const Trace a = tracer.trace(first, {.values = compare::ValueTable()});
  const Trace b = tracer.trace(second, {.beside = &a});
  std::unique_ptr<TracePair> pair;
  tracer.exclusively([&] { pair = std::make_unique<TracePair>(a, b, /*shares_constants=*/false); });
  const rules::Gap& gap = pair->gap;
  Agreement agreement{.distance = gap.of_programs, .wide_distance = gap.of_twins};
  const std::optional<TrackingGap> untracked =
      gap.is_mismatch ? locate(tracer, {&first, &second}, a, b, *pair) : std::nullopt;
  agreement.verdict = gap.is_mismatch && !untracked ? "different"
                      : pair->is_identical          ? "identical"
                                                    : "rounding";
  if (untracked)
    agreement.remarks.push_back(
        "At " + line_of(*untracked->place) + ' ' + untracked->what +
        ", which may explain that. It may also hide a fault; compare them in a wider dtype to be sure.");
  if (agreement.verdict == "rounding") note_other_bits(tracer.context(), a, b, *pair, agreement);
  tracer.context().report.conclude(std::move(agreement));
}

}  // namespace freebench::handlers
