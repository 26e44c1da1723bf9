#include "handlers/agreement/traces.h"

#include "common/text.h"
#include "compare/measures.h"

namespace freebench::handlers {
namespace {

bool have_same_bits(const at::Tensor& a, const at::Tensor& b) {
  const auto bytes = [](const at::Tensor& each) { return each.contiguous().flatten().view(at::kByte); };
  return a.scalar_type() == b.scalar_type() && (a.numel() == 0 || bytes(a).equal(bytes(b)));
}

const Precision& coarsest(const Precision* a, const Precision* b) {
  return *coarser(coarser(a, b), &kFloat64);
}

}  // namespace

TracePair::TracePair(const Trace& first, const Trace& second, bool shares_constants)
    : precision(coarsest(first.precision, second.precision)),
      least(rules::least_mismatch(precision, coarsest(first.wide, second.wide), shares_constants)) {
  std::vector<rules::ResultGap> gaps;
  for (std::size_t i = 0; i < first.results.size(); ++i) {
    const Trace::Result& a = first.results[i];
    const Trace::Result& b = second.results[i];
    const at::Tensor real_a = a.real.to(at::kDouble);
    const at::Tensor real_b = b.real.to(at::kDouble);
    const Distance own_a = compare::distance(real_a, a.wide);
    const Distance own_b = compare::distance(real_b, b.wide);
    gaps.push_back({compare::distance(b.wide, a.wide), compare::distance(real_b, real_a),
                    std::max(own_a.error, own_b.error),
                    std::max(own_a.of_rest().error, own_b.of_rest().error)});
    is_identical = is_identical && have_same_bits(a.real, b.real);
  }
  gap = rules::gap_of(gaps, precision, coarsest(first.wide, second.wide), least);
}

std::optional<grad::Difference> leaves_at(const Trace& traced, const Trace& other,
                                          std::span<const compare::ValueTable* const> tables) {
  if (!traced.tape || traced.wide != &kFloat64) return std::nullopt;
  std::vector<grad::Seed> seeds;
  bool has_other_choices = false;
  for (std::size_t i = 0; i < traced.results.size(); ++i) {
    const auto& [tensor, twin, real, wide] = traced.results[i];
    if (traced.first_nan && wide.isnan().gt(other.results[i].wide.isnan()).any().item<bool>())
      return std::nullopt;
    const at::Tensor apart = wide.sub(other.results[i].wide).nan_to_num_(0, 0, 0);
    apart.masked_fill_(apart.abs().le(wide.abs().mul_(std::sqrt(kFloat64.roundoff))), 0);
    if (tensor.is_floating_point()) seeds.push_back({twin, tensor, apart.to(tensor.device())});
    has_other_choices = has_other_choices || (!tensor.is_floating_point() && apart.any().item<bool>());
  }
  const auto look_up = [&](std::size_t position, std::size_t /*result*/, const at::Tensor& wide) {
    const at::Tensor keys = traced.keys_of(position, wide);
    compare::ValueTable::Found found = tables.front()->look_up(keys);
    for (const compare::ValueTable* table : tables.subspan(1)) {
      const auto [present, absent] = table->look_up(keys);
      found = {found.present.logical_or(present), found.absent.logical_and(absent)};
    }
    return found;
  };
  const auto sweep = [&](const grad::Masks& excused) {
    return grad::first_difference(traced.tape->copy(), seeds, look_up,
                                  /*counts_copies=*/traced.is_positional, excused);
  };
  std::optional<grad::Difference> found = has_other_choices ? std::nullopt : sweep({});
  if (!found) {  // a choice has no derivative, so the sweep begins again at what it was made from
    seeds = traced.deciders;
    for (grad::Seed& seed : seeds)
      seed.adjoint = grad::arbitrary_like(seed.twin->view_for(seed.tensor, seed.tensor.device()));
    found = sweep({});
  }
  std::set<const Place*> places;
  for (const rules::Kernel& each : other.kernels) places.insert(each.label.place);
  const auto is_shared = [&](std::size_t position) {
    return places.contains(traced.kernels[position].label.place);
  };
  if (!found || traced.is_positional || is_shared(found->position)) return found;
  // At a line that both runs share, two wrong values may only have cancelled, as shifted positions do in a
  // score.
  grad::Masks right = grad::values_shown_right(traced.tape->copy(), look_up);
  std::erase_if(right, [&](const auto& each) { return is_shared(each.first.first); });
  return right.empty() ? found : sweep(right).value_or(*found);
}

const TrackingGap* tracking_gap_in(const Trace& trace, const Trace& other,
                                   std::optional<grad::Difference> arose, double gap) {
  std::set<std::uint64_t> theirs;
  for (const TrackingGap& each : other.tracking_gaps) theirs.insert(each.flips.begin(), each.flips.end());
  const auto found = std::ranges::find_if(trace.tracking_gaps, [&](const TrackingGap& each) {
    const bool is_harmless =
        !each.flips.empty() && (!trace.sets_choices_aside || std::ranges::includes(theirs, each.flips));
    return !is_harmless && gap <= each.limit && (!arose || each.position <= arose->position);
  });
  return found == trace.tracking_gaps.end() ? nullptr : &*found;
}

void require_repeat(const Trace& trace, const Trace& repeat, const rules::Gap& gap, const std::string& name) {
  const rules::Gap own = TracePair(trace, repeat, /*shares_constants=*/true).gap;
  if (!rules::explains(own, gap)) return;
  throw std::invalid_argument(
      name + ": it does not repeat itself; two calls from the same random state gave results " +
      percent(own.of_twins) +
      " apart. Let it begin afresh: clear its gradients and caches, and seed any generator of its own");
}

std::string line_of(const Place& place) {
  return std::filesystem::path(place.file).filename().string() + ':' + std::to_string(place.line);
}

std::string call_of(const rules::Kernel& kernel) {
  return *kernel.label.op + " at " + line_of(*kernel.label.place);
}

PathStep step_of(const char* role, const rules::Kernel& kernel) {
  const Place& place = *kernel.label.place;
  return {role, kernel.label.api(), place.module, place.file, place.line};
}

void flag_at(Context& context, const Trace& trace, const std::optional<grad::Difference>& difference,
             Verdict verdict) {
  static const std::string no_call = "result";
  Label label{.op = &no_call, .layer = "shadow"};
  const bool has_nan = trace.first_nan && std::isinf(verdict.error);
  if (!trace.kernels.empty()) {
    const rules::Kernel& kernel = trace.kernels[difference ? difference->position
                                                : has_nan  ? *trace.first_nan
                                                           : trace.kernels.size() - 1];
    label = kernel.label;
    const Precision* precision = nullptr;  // a composite may have wider kernels within it
    for (const rules::Kernel& each : trace.kernels) {
      if (std::tie(each.label.op, each.label.ordinal, each.label.stage) ==
          std::tie(label.op, label.ordinal, label.stage))
        precision = coarser(precision, each.precision);
    }
    verdict.dtype = precision->name;
    verdict.path.insert(verdict.path.begin(), step_of("origin", kernel));
  }
  if (difference) {
    verdict.shape = difference->shape;
  } else {
    verdict.evidence =
        has_nan ? "This call gives the run's first NaN."
        : trace.tape
            ? "No call computes values that differ, so they are chosen or arranged otherwise. This is the "
              "last call."
            : "The run is too large to trace within twin_memory; use a shorter input. This is its last call.";
  }
  label.step = 0;
  context.report.flag(label, {&verdict, 1});
}

}  // namespace freebench::handlers
