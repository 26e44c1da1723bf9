#include "handlers/judge/inquiry.h"

#include "rules/tolerance.h"

namespace freebench::handlers {
namespace {

const std::string kReplay = "a replay of the step";

/// One judgement may replay this many times the tape's kernels, and a small tape more often.
constexpr std::int64_t kMostReplays = 32;
constexpr std::int64_t kSpareKernels = 10'000;

/// The other ranks wait meanwhile, and NCCL ends a job after ten minutes of that.
constexpr std::chrono::minutes kLongestInJob(1);

/// A replay that cannot be made is no call that was skipped: the sink's note says so.
struct FailuresOnly final : SkipCounter {
  explicit FailuresOnly(SkipCounter& counter) : counter(counter) {}
  void skipped(Skip /*reason*/) override {}
  void failed(const std::string& op, std::string_view what) override { counter.failed(op, what); }
  SkipCounter& counter;
};

}  // namespace

Inquiry::Inquiry(Context& context, const grad::Tape* tape)
    : context_(context),
      tape_(tape),
      kernels_left_(tape == nullptr ? 0 : kSpareKernels + (kMostReplays * std::ssize(tape->kernels))) {}

grad::Playback Inquiry::playback_of(std::span<const Sink* const> sinks) const {
  std::vector<grad::Moment> moments;
  for (const Sink* sink : sinks)
    std::ranges::transform(sink->parts, std::back_inserter(moments), &Sink::Part::moment);
  return {*tape_, std::move(moments)};
}

std::optional<std::vector<Replayed>> Inquiry::replay(std::span<const Sink* const> sinks,
                                                     Experiment experiment) {
  std::vector<std::pair<std::size_t, const Sink::Part*>> parts;
  for (std::size_t i = 0; i < sinks.size(); ++i) {
    for (const Sink::Part& part : sinks[i]->parts) parts.emplace_back(i, &part);
  }
  if (parts.empty() || kernels_left_ <= 0 || interrupt::kept) return std::nullopt;
  if (std::chrono::steady_clock::now() - start_ > kLongestInJob && context_.host->rank()) return std::nullopt;
  std::vector<Replayed> outcomes(sinks.size());
  FailuresOnly failures(context_.report);
  const bool is_made = attempt(failures, kReplay, [&] {
    const grad::Playback steps = playback_of(sinks);
    kernels_left_ -= std::ssize(steps.kernels()) + 1;
    context_.host->let_others_run([&] {
      try {
        experiment(steps, [&](std::size_t i, const at::Tensor& values) {
          outcomes[parts[i].first].add(*parts[i].second, values);
        });
      } catch (const perturb::NoRoomOnDisk&) {
        context_.report.unseen(unseen::kBlame);
        kernels_left_ = 0;
        throw Skipped{Skip::kMemoryLimit};
      }
    });
  });
  return is_made ? std::optional(std::move(outcomes)) : std::nullopt;
}

std::optional<Replayed> Inquiry::replay(const Sink& sink, Experiment experiment) {
  const auto outcomes = replay(std::array{&sink}, experiment);
  return outcomes ? std::optional(outcomes->front()) : std::nullopt;
}

std::optional<std::vector<Replayed>> Inquiry::draw(std::span<const Sink* const> sinks, double roundings,
                                                   int seed) {
  if (!parameters_) {
    context_.host->for_each_parameter([&known = parameters_.emplace()](const std::string& /*module*/,
                                                                       std::string_view /*name*/,
                                                                       const at::Tensor& weight) {
      known.insert(intercept::storage_of(weight));
    });
  }
  bool has_left_domain = false;
  auto outcomes = replay(sinks, [&](const grad::Playback& steps, grad::Playback::Deliver deliver) {
    try {
      grad::with_moved_inputs(steps, *parameters_, roundings, seed, deliver);
    } catch (const Skipped& skipped) {
      if (skipped.reason != Skip::kOutsideDomain) throw;
      has_left_domain = true;
    }
  });
  if (!outcomes) return std::nullopt;
  for (std::size_t i = 0; Replayed& each : *outcomes) {
    const auto count = static_cast<double>(sinks[i++]->count);
    if (has_left_domain || static_cast<double>(each.not_finite) > rules::kMajority * count)
      each.from_wide = each.norm = HUGE_VAL;
  }
  return outcomes;
}

void Inquiry::measure_floors(std::span<Sink* const> sinks) {
  std::vector<Sink*> open;
  std::ranges::copy_if(sinks, std::back_inserter(open),
                       [](const Sink* each) { return !each->parts.empty(); });
  for (int draws = 1; !open.empty(); ++draws) {
    const std::optional<std::vector<Replayed>> moved =
        draw(std::vector<const Sink*>(open.begin(), open.end()), 1, draws);
    if (!moved) return;
    for (std::size_t i = 0; i < open.size(); ++i) {
      Sink& sink = *open[i];
      sink.is_zero = sink.is_part && sink.wide != nullptr &&
                     rules::is_exactly_zero({.error = sink.distance, .reference = (*moved)[i].norm},
                                            *sink.precision, *sink.wide);
      sink.add_draw(sink.is_zero ? sink.distance : (*moved)[i].from_wide);
    }
    // Once the whole gradient is at fault, its parts are not judged.
    const bool has_whole = std::ranges::any_of(open, [](const Sink* each) {
      return !each->is_part && each->reach == rules::Reach::kGradient && rules::judge(*each).is_fault;
    });
    std::erase_if(open, [&](const Sink* each) {
      return !each->is_judged || (has_whole && each->is_part) || !rules::needs_another_draw(*each);
    });
  }
}

bool Inquiry::inherits_error(const Sink& sink) {
  return tape_ != nullptr && grad::inherits_error(playback_of(std::array{&sink}));
}

double Inquiry::share_of_branches(const Sink& sink) {
  if (tape_ == nullptr || !grad::has_branches(playback_of(std::array{&sink}))) return 0;
  const std::optional<Replayed> outcome = replay(sink, grad::with_programs_branches);
  return outcome ? std::clamp(1 - std::pow(outcome->from_real / sink.distance, 2), 0.0, 1.0) : 0;
}

bool Inquiry::comes_from_ties(const Sink& sink, double of_branches) {
  constexpr int kDraws = 6;  // a tie flips in one direction only, and not under every draw
  rules::SinkError rest = sink;
  rest.error *= std::sqrt(1 - of_branches);
  rest.distance *= std::sqrt(1 - of_branches);
  for (int i = 0; i < kDraws && !rules::judge(rest).is_fault; ++i) {
    const auto moved = draw(std::array{&sink}, i % 2 == 0 ? rules::kAboveFloor : -rules::kAboveFloor, i / 2);
    if (moved && std::pow(moved->front().from_wide / sink.distance, 2) > rules::kMajority) return true;
  }
  return false;
}

std::vector<rules::SiteShare> Inquiry::suspects_of(const Sink& sink) const {
  std::vector<rules::SiteShare> estimates = rules::Trail(sink.ends).sites();
  if (tape_ == nullptr) return estimates;
  rules::Sites known;  // the trail leaves out statistics, and what lies far back
  for (const rules::SiteShare& each : estimates) known.insert(each.kernel->label.place);
  const grad::Playback steps = playback_of(std::array{&sink});
  for (const grad::TapedKernel* kernel : steps.kernels()) {
    if (kernel->blamed == kernel->site.label.place && known.insert(kernel->blamed).second)
      estimates.push_back({std::make_shared<const rules::Kernel>(kernel->site)});
  }
  return estimates;
}

rules::Blame Inquiry::search(const Sink& sink, c10::function_ref<double(const Replayed&)> share_of,
                             Blamed& blamed) {
  return rules::find_blame(suspects_of(sink), [&](const rules::Sites& sites) -> std::optional<double> {
    const std::optional<Replayed> outcome =
        replay(sink, [&](const grad::Playback& steps, grad::Playback::Deliver deliver) {
          blamed.own_errors.merge(grad::with_errors_of(steps, sites, deliver));
        });
    if (!outcome) return std::nullopt;
    blamed.is_confirmed = true;
    return outcome->not_finite > 0 ? 1 : share_of(*outcome);
  });
}

Inquiry::Blamed Inquiry::blame(const Sink& sink) {
  Blamed blamed;
  rules::Blame found =
      search(sink, [&](const Replayed& outcome) { return outcome.share_of(sink.distance); }, blamed);
  // Where no digit is left, errors no longer add up. Then the sites are sought that suffice for a fault.
  if (found.is_spread && sink.error > rules::kAllNoise && rules::judge(sink).is_fault) {
    const auto suffices = [&](const Replayed& outcome) {
      rules::SinkError alone = sink;
      alone.error *= (alone.distance = outcome.from_wide) / sink.distance;
      return rules::judge(alone).is_fault ? 1.0 : 0.0;
    };
    if (rules::Blame sufficient = search(sink, suffices, blamed); !sufficient.is_spread)
      found = std::move(sufficient);
  }
  static_cast<rules::Blame&>(blamed) = std::move(found);
  return blamed;
}

Inquiry::Blamed Inquiry::blame_bias(const Sink& sink) {
  Replayed program;
  for (const Sink::Part& part : sink.parts) program.add(part, part.real);
  Blamed blamed;
  if (!(program.along_bias > 0)) return blamed;
  static_cast<rules::Blame&>(blamed) =
      search(sink, [&](const Replayed& outcome) { return outcome.along_bias / program.along_bias; }, blamed);
  return blamed;
}

std::optional<double> Inquiry::repaired(const Sink& sink,
                                        c10::function_ref<bool(const rules::Kernel&)> is_repaired,
                                        at::ScalarType dtype) {
  const std::optional<Replayed> outcome =
      replay(sink, [&](const grad::Playback& steps, grad::Playback::Deliver deliver) {
        try {
          grad::with_repair(steps, is_repaired, dtype, deliver);
        } catch (const c10::LinAlgError&) {
          throw Skipped{Skip::kOutsideDomain};
        }
      });
  if (!outcome) return std::nullopt;
  if (outcome->not_finite > 0) return HUGE_VAL;
  // As the sink's own error is stated.
  const bool is_measured = sink.distance > 0 && !sink.non_finite && sink.norm > 0;
  return outcome->from_wide == 0
             ? 0
             : outcome->from_wide * (is_measured ? sink.error / sink.distance : 1 / outcome->norm);
}

std::optional<std::vector<Replayed>> Inquiry::with_wide_constants(std::span<Sink* const> sinks,
                                                                  const rules::Sites& sites) {
  return replay(std::vector<const Sink*>(sinks.begin(), sinks.end()),
                [&](const grad::Playback& steps, grad::Playback::Deliver deliver) {
                  grad::with_wide_constants(steps, sites, deliver);
                });
}

std::optional<intercept::Replay> Inquiry::call_of(const rules::Kernel& kernel) {
  std::optional<intercept::Replay> call;
  FailuresOnly failures(context_.report);
  if (tape_ != nullptr)
    attempt(failures, kReplay,
            [&] { context_.host->let_others_run([&] { call = grad::call_at(*tape_, kernel.position); }); });
  return call;
}

}  // namespace freebench::handlers
