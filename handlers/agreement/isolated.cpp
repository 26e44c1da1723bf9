#include "common/text.h"
#include "handlers/agreement/agreement.h"
#include "handlers/agreement/traces.h"

namespace freebench::handlers {
namespace {

at::Tensor is_spoilt(const Trace::Result& given, const Trace::Result& changed) {
  return given.real.to(at::kDouble)
      .isfinite()
      .logical_not_()
      .logical_and_(changed.real.to(at::kDouble).isfinite());
}

bool is_spoilt_by_others(const Trace& given, const Trace& changed) {
  return !std::ranges::equal(given.results, changed.results, [](const auto& a, const auto& b) {
    return !is_spoilt(a, b).any().template item<bool>();
  });
}

/// Values that we drew may lie outside the function's domain. What comes of that is no leak of the caller's.
void ignore_non_finite(Trace& changed, const Trace& given) {
  for (std::size_t i = 0; i < changed.results.size(); ++i) {
    Trace::Result& result = changed.results[i];
    result.wide = result.wide.where(result.wide.isfinite(), given.results[i].wide);
  }
}

/// The call that a NaN crosses a mask in is the first where it stands in the place of a value that matters.
void flag_crossing(Tracer& tracer, const Trace& given, const Tracer::Program& changed) {
  Trace clean = tracer.trace(changed, {.tape = grad::Tape(grad::Tape::Use::kSweep)});
  std::optional<grad::Difference> found;
  tracer.exclusively([&] {
    if (!clean.tape) return;
    std::vector<grad::Seed> seeds;
    for (std::size_t i = 0; i < clean.results.size(); ++i) {
      const Trace::Result& each = clean.results[i];
      if (each.tensor.is_floating_point())
        seeds.push_back({each.twin, each.tensor,
                         grad::arbitrary_like(each.wide)
                             .mul_(is_spoilt(given.results[i], each))
                             .to(each.tensor.device())});
    }
    const auto look_up = [&](std::size_t position, std::size_t result, const at::Tensor& wide) {
      const auto known = given.non_finite->find({position, result});
      const bool is_known = known != given.non_finite->end() && known->second.sizes() == wide.sizes();
      const at::Tensor absent =
          is_known ? known->second.logical_and(wide.isfinite()) : wide.new_zeros(wide.sizes(), at::kBool);
      return compare::ValueTable::Found{absent.logical_not(), absent};
    };
    found = grad::first_difference(std::move(*clean.tape), seeds, look_up, /*counts_copies=*/true);
  });
  flag_at(
      tracer.context(), found ? clean : given, found,
      {.kind = Kind::kLeak,
       .error = HUGE_VAL,
       .evidence =
           "Here a NaN or an infinity from `others` takes the place of values that matter to the result.",
       .advice = "Neither a factor of 0 nor an added mask stops a NaN: replace these values with where() or "
                 "masked_fill before this call."});
}

/// Returns the tracking gap that explains the twins' gap, or else makes a finding.
std::optional<TrackingGap> flag_mixing(Tracer& tracer, const Isolation& programs, const Trace& given,
                                       const Trace& changed, const TracePair& pair) {
  const Trace own_changed =
      tracer.trace(programs.with_own_changed, {.values = compare::ValueTable(), .is_positional = true});
  Trace again =
      tracer.trace(programs.as_given, {.tape = grad::Tape(grad::Tape::Use::kSweep), .is_positional = true});
  std::optional<grad::Difference> found;
  tracer.exclusively([&] {
    require_repeat(given, again, pair.gap, "fn");

    found = leaves_at(again, changed, std::array{&*changed.values, &*own_changed.values});
    if (!found) found = leaves_at(again, changed, std::array{&*changed.values});  // they take its place
  });
  // The others' own choices flip otherwise when they change, so only the other tracking gaps count.
  std::erase_if(again.tracking_gaps, [](const TrackingGap& each) { return !each.flips.empty(); });
  if (const TrackingGap* untracked = tracking_gap_in(again, changed, found, pair.gap.of_twins))
    return *untracked;
  flag_at(tracer.context(), again, found,
          {.kind = Kind::kLeak,
           .error = pair.gap.of_twins,
           .limit = pair.least,
           .evidence = found ? "Here `others` first affects values that matter to the result: " +
                                   percent(found->share) + " of this call's."
                             : ""});
  return std::nullopt;
}

}  // namespace

void isolated(Tracer& tracer, const Isolation& programs) {
  tracer.keep_quantizers();  // a scale that the others share is a way for them to reach the result
  Trace wanted;
  wanted.non_finite.emplace();
  const Trace given = tracer.trace(programs.as_given, std::move(wanted));
  Agreement agreement{.verdict = "isolated"};
  for (const Tracer::Program& program : programs.with_others_changed) {
    Trace changed = tracer.trace(program, {.values = compare::ValueTable(), .is_positional = true});
    std::unique_ptr<TracePair> pair;
    bool is_crossed = false;
    tracer.exclusively([&] {
      is_crossed = is_spoilt_by_others(given, changed);
      ignore_non_finite(changed, given);
      pair = std::make_unique<TracePair>(given, changed, /*shares_constants=*/true);
    });
    const rules::Gap& gap = pair->gap;
    if (std::isfinite(gap.of_programs) || is_crossed)
      agreement.distance = std::max(agreement.distance, gap.of_programs);
    agreement.wide_distance = std::max(agreement.wide_distance, gap.of_twins);
    if (is_crossed) {
      flag_crossing(tracer, given, program);
    } else if (!gap.is_mismatch) {
      continue;
    } else if (const std::optional<TrackingGap> untracked =
                   flag_mixing(tracer, programs, given, changed, *pair)) {
      agreement.remarks = {
          "At " + line_of(*untracked->place) + ' ' + untracked->what +
          ", which may explain that. It may also hide a leak; try a wider dtype to be sure."};
      continue;
    }
    agreement = {"leaks", gap.of_programs, gap.of_twins};
    break;
  }
  tracer.context().report.conclude(std::move(agreement));
}

}  // namespace freebench::handlers
