#include "handlers/judge/constants_check.h"

#include "common/text.h"
#include "compare/measures.h"
#include "rules/culprit.h"
#include "rules/kinds.h"
#include "rules/runs.h"

namespace freebench::handlers {

bool ConstantsCheck::comes_from_dtype(const Place& place, bool is_large) {
  const auto [entry, is_new] = limits_.try_emplace({place.file, place.line});
  if (is_new) entry->second = context_.host->limits_in_use(place.file, place.line);
  return std::ranges::any_of(entry->second, [&](const std::string& limit) {
    return (limit == "max" || limit == "min") == is_large;
  });
}

std::shared_ptr<const perturb::WideConstants> ConstantsCheck::suspects_in(const perturb::CheckedCall& checked,
                                                                          const perturb::TwinRun& run) {
  const perturb::WideConstants found(*checked.replay, run.wide, run.dtype);
  if (found.limits_of() == nullptr) return nullptr;
  const Place& place = *checked.label.place;
  const Line line(place.file, place.line);
  auto constants = std::make_shared<const perturb::WideConstants>(found);
  if (checked.label.stage == Stage::kBackward) return suspects_.contains(line) ? constants : nullptr;
  if (!comes_from_dtype(place, found.are_large())) return nullptr;
  const at::Tensor own = perturb::run_on_copies(*checked.replay, run.wide, run.dtype).at(0);
  const at::Tensor other = found.run(*checked.replay, run.wide).at(0);
  const double effect = own.is_floating_point()
                            ? rules::finite_error(compare::distance(own, other))
                            : rules::error_of_flips(own.ne(other).to(at::kFloat).mean().item<double>());
  if (!rules::is_much_worse(examined_[line], effect)) return suspects_.contains(line) ? constants : nullptr;
  Suspect& suspect = suspects_[line];
  suspect.sites.insert(&place);
  if (effect > suspect.effect)
    std::tie(suspect.kernel, suspect.constants, suspect.effect) = std::tuple(
        std::make_shared<const rules::Kernel>(checked.label, checked.op, checked.named, found.limits_of()),
        constants, effect);
  return constants;
}

at::Tensor ConstantsCheck::wide_result_of(const perturb::CheckedCall& checked, const perturb::TwinRun& run) {
  const perturb::WideConstants found(*checked.replay, run.wide, run.dtype);
  if (found.limits_of() == nullptr || !comes_from_dtype(*checked.label.place, found.are_large())) return {};
  return found.run(*checked.replay, run.wide).at(0);
}

void ConstantsCheck::judge(Inquiry& inquiry, std::span<Sink> sinks) {
  std::vector<Sink*> affected;
  for (Sink& each : sinks) {
    if (each.has_dtypes_constant && each.is_judged && !each.non_finite && !each.parts.empty())
      affected.push_back(&each);
  }
  for (const auto& [line, suspect] : suspects_) {
    const auto outcomes = inquiry.with_wide_constants(affected, suspect.sites);
    if (!outcomes) return;
    std::vector<Sink> changed;
    for (const Replayed& outcome : *outcomes) {
      Sink& sink = changed.emplace_back(*affected[changed.size()]);
      sink.error = outcome.from_wide == 0
                       ? 0
                       : outcome.from_wide / std::max(outcome.norm, sink.norm * rules::kNextToNothing);
      sink.distance = outcome.from_wide;
      sink.precision = coarser(sink.precision, suspect.constants->limits_of());
    }
    std::vector<Sink*> open;
    for (Sink& each : changed) {
      if (!each.floor && each.error > each.tolerance()) open.push_back(&each);
    }
    inquiry.measure_floors(open);

    rules::Cause cause = rules::rounding_in(suspect.kernel);
    cause.kind = rules::classify({.exceeds_range = suspect.constants->are_large()});
    cause.is_minor = true;
    for (const Sink& each : changed) {
      const rules::Judgement judgement = rules::judge(each);
      if (!judgement.is_fault) continue;
      cause.reached.insert(name_of(each.reach));
      if (std::pair(!judgement.is_minor, each.error) > std::pair(!cause.is_minor, cause.effect))
        std::tie(cause.effect, cause.limit, cause.is_minor) =
            std::tuple(each.error, each.tolerance(), judgement.is_minor);
    }
    if (cause.reached.empty()) continue;
    cause.evidence = "A constant of " + name_of(*suspect.kernel) + " comes from the limits of " +
                     std::string(suspect.constants->limits_of()->name) +
                     ". In a replay with those of a wider dtype, the result differs by " +
                     relative_size(cause.effect) + '.';
    cause.advice = suspect.constants->are_large()
                       ? "Keep these values in float32 or bfloat16, where they need no clamp."
                       : "Choose this constant by the size of the values, and not by their dtype; compute in "
                         "float32 if it must be smaller than the dtype allows.";
    pending_.add(std::move(cause));
    has_found_ = true;
  }
}

bool ConstantsCheck::end_step() {
  for (const auto& [line, suspect] : std::exchange(suspects_, {})) examined_[line] = suspect.effect;
  return has_found_;
}

}  // namespace freebench::handlers
