#include "handlers/judge/judge.h"

#include "common/patterns.h"
#include "rules/excuses.h"
#include "rules/long_sums.h"
#include "rules/runs.h"

namespace freebench::handlers {
namespace {

using rules::Reach;

constexpr std::int64_t kLongestWait = 64;  // steps

bool lacks_floor(const Sink& sink) {
  return sink.is_judged && !sink.non_finite && rules::judge(sink).excuse == rules::kNoReplay;
}

}  // namespace

bool SinkJudge::is_suspect(const rules::ErrorState& state) const {
  if (!state.trail || state.status != rules::ErrorState::Status::kTracked) return false;
  double least = sink_of(state, Reach::kKept).tolerance();
  for (const Tolerance& each : context_.options.tolerance) least = std::min(least, each.error);
  return std::max(state.error, state.rest_error) > least || state.has_dtypes_constant ||
         state.is_wrongly_infinite();
}

void SinkJudge::add(const rules::ErrorState& state, perturb::Twin* twin, Reach reach) {
  if (!is_suspect(state) || (context_.options.stage == "backward" && reach != Reach::kGradient)) return;
  Sink sink = sink_of(state, reach);
  if (pending_.reach(state, reach)) sink.non_finite = state.cause;
  if (sink.non_finite && (sink.non_finite->is_shared || !culprits_.is_new(*sink.non_finite))) return;
  const auto earlier = waiting_.find(sink.key());
  if (earlier != waiting_.end() && earlier->second.error >= sink.error) return;
  if (twin != nullptr && tape.get() != nullptr) attach(sink, *twin, *tape.get(), /*copies=*/true);
  waiting_.insert_or_assign(sink.key(), std::move(sink));
}

std::optional<Sink> SinkJudge::gradient(const rules::ErrorState& state, perturb::Twin* twin) {
  if (state.is_wrongly_infinite()) add(state, twin, Reach::kGradient);
  if (!state.trail || !state.is_finite()) return std::nullopt;
  Sink sink = sink_of(state, Reach::kGradient);
  sink.is_part = true;
  if (twin != nullptr && tape.get() != nullptr) attach(sink, *twin, *tape.get(), /*copies=*/false);
  return sink;
}

bool SinkJudge::is_zero(const std::string& parameter) const {
  const auto found = known_.find({Reach::kGradient, parameter, nullptr, nullptr});
  return found != known_.end() && found->second.is_zero;
}

void SinkJudge::choose_tolerance(Sink& sink) const {
  if (context_.options.tolerance.empty()) return;
  const rules::Trail trail(sink.ends);
  if (const std::optional<rules::Route> route = trail.likeliest_route()) {
    sink.chosen_tolerance = pending_.chosen_tolerance(*route->origin->kernel);
    if (route->magnifier != nullptr)
      sink.chosen_tolerance =
          std::max(sink.chosen_tolerance, pending_.chosen_tolerance(*route->magnifier->kernel));
  }
}

const SinkJudge::Known* SinkJudge::recent(const Sink& sink) const {
  const auto found = known_.find(sink.key());
  const bool holds = found != known_.end() && !rules::is_much_worse(found->second.error, sink.error) &&
                     step_ < found->second.due;
  return holds ? &found->second : nullptr;
}

/// Without a replay, an earlier step's has to do. A sink that has shrunk keeps its floor's distance.
void SinkJudge::guess_floor(Sink& sink) {
  lacked_tape_ = lacked_tape_ || !sink.is_logged;
  sink.floor.reset();
  sink.is_floor_borrowed = true;
  if (const auto found = known_.find(sink.key()); found != known_.end()) {
    sink.floor =
        found->second.floor * std::max(1.0, found->second.norm > 0 ? sink.norm / found->second.norm : 1);
  } else if (last_floor_ && !sink.is_logged) {
    sink.floor = *last_floor_ * sink.norm;
  }
  if (sink.explained > 0) sink.floor = std::max(sink.floor.value_or(0), sink.explained * sink.norm);
}

void SinkJudge::find_floors(Inquiry& inquiry, std::vector<Sink>& sinks, bool is_first_stated) {
  const bool wants_all = is_first_stated && (!last_floor_ || context_.options.explain);
  std::vector<Sink*> open;
  for (Sink& sink : sinks) {
    const bool is_stated = is_first_stated && &sink == sinks.data();
    const bool is_notable = is_stated && sink.error > sink.tolerance();
    const Known* known = recent(sink);
    if ((wants_all && (is_stated || sink.is_part)) ||
        (known == nullptr && (is_notable || lacks_floor(sink)))) {
      open.push_back(&sink);
    } else if (known != nullptr && lacks_floor(sink)) {
      sink.is_judged = known->culprit != nullptr;
      sink.floor = known->norm > 0 ? known->floor * sink.norm / known->norm : known->floor;
    }
  }
  inquiry.measure_floors(open);
  measured_.clear();
  for (Sink* sink : open) {
    if (!sink->floor) continue;
    Known& known = known_[sink->key()];
    const bool is_due = step_ >= known.due;
    known.wait = is_due ? std::min(4 * known.wait, kLongestWait) : known.wait;
    known = {*sink->floor,  sink->norm,         is_due ? sink->error : std::max(known.error, sink->error),
             known.culprit, step_ + known.wait, known.wait,
             sink->is_zero};
    measured_.insert(sink->key());
  }
  if (is_first_stated && measured_.contains(sinks.front().key()))
    last_floor_ = sinks.front().relative_floor().value_or(0);
}

Culprits::Ref SinkJudge::examine(Inquiry& inquiry, Sink& sink, Explained* stated) {
  // Once replays have shown one part's error to be spread, the estimates are trusted for the others.
  const auto seems_spread = [&] {
    return rules::Trail(sink.ends).sites().front().share < 1 / rules::kFewLines;
  };
  sink.is_spread = sink.is_part && (has_spread_part_ || sink.parts.empty()) && seems_spread();
  if (sink.floor && !sink.is_spread)
    sink.comes_from_ties = inquiry.comes_from_ties(sink, inquiry.share_of_branches(sink));
  if (!rules::judge(sink).is_fault) return nullptr;
  const Inquiry::Blamed blamed = inquiry.blame(sink);
  sink.is_spread = blamed.is_confirmed ? blamed.is_spread : seems_spread();
  has_spread_part_ = has_spread_part_ || (sink.is_part && sink.is_spread);
  if (stated != nullptr && blamed.is_confirmed)
    std::tie(stated->shares, explained_error_) = std::tie(blamed.shares, sink.error);
  return rules::judge(sink).is_fault ? culprits_.find(inquiry, sink, blamed) : nullptr;
}

bool SinkJudge::decide(Inquiry& inquiry, Sink& sink, Explained* stated) {
  const bool is_measured = measured_.contains(sink.key());
  if (lacks_floor(sink) ||
      (is_measured && rules::judge(sink).excuse == rules::kAtFloor && inquiry.inherits_error(sink))) {
    lacked_update_ = lacked_update_ || (is_measured && has_backward_ && sink.reach == Reach::kWeight);
    known_.erase(is_measured ? sink.key() : Sink::Key());
    guess_floor(sink);
    sink.parts.clear();
  }
  rules::Judgement judgement = rules::judge(sink);
  const auto known = known_.find(sink.key());
  Culprits::Ref culprit = judgement.is_fault ? culprits_.recognise(sink) : nullptr;
  if (!culprit && !is_measured && recent(sink) != nullptr) culprit = known->second.culprit;
  // What is only logged, or is one part of many, adds nothing to a fault that is known already.
  const bool is_new = judgement.is_fault && !culprit && !(has_fault_ && (sink.is_logged || sink.is_part));
  if (is_new) {
    culprit = examine(inquiry, sink, stated);
    judgement = rules::judge(sink);
  }
  if (known != known_.end() && is_measured) known->second.culprit = judgement.is_fault ? culprit : nullptr;
  if (judgement.is_fault && culprit) {
    culprits_.charge(*culprit, sink, judgement.is_minor);
    has_fault_ = has_fault_ || !judgement.is_minor;
  }
  const bool is_worth_noting =
      judgement.excuse == rules::kResidual ||
      (judgement.excuse == rules::kNoReplay && tape.get() == nullptr) ||
      (judgement.excuse != rules::kZero && is_measured && sink.error > rules::kHighSeverity);
  if (judgement.excuse != nullptr && is_worth_noting && !sink.is_logged && !sink.is_part)
    culprits_.note(sink, judgement.excuse);
  return judgement.is_fault;
}

void SinkJudge::explain(Inquiry& inquiry, const Sink& sink, Explained& stated) {
  const bool is_notable = sink.error > rules::default_tolerance(*sink.precision) &&
                          rules::is_much_worse(explained_error_, sink.error);
  if (!stated.shares.empty() || !(is_notable || context_.options.explain) || !(sink.distance > 0) ||
      rules::judge(sink).excuse == rules::kZero)
    return;
  lacked_tape_ = lacked_tape_ || (sink.parts.empty() && tape.get() == nullptr);
  if (sink.parts.empty()) return;
  explained_error_ = sink.error;
  stated.from_branches = rules::judge(sink).is_fault ? 0 : inquiry.share_of_branches(sink);
  stated.shares = stated.from_branches > rules::kMajority && !context_.options.explain
                      ? rules::Trail(sink.ends).sites()
                      : inquiry.blame(sink).shares;
  for (rules::SiteShare& site : stated.shares) site.share *= 1 - stated.from_branches;
}

Explained SinkJudge::judge(std::vector<Sink> sinks, bool is_first_stated) {
  Explained stated;
  if (sinks.empty()) return stated;
  Inquiry inquiry(context_, tape.get());
  for (Sink& sink : sinks) {
    choose_tolerance(sink);
    if (sink.reach != Reach::kGradient) focus(sink, sink.tolerance());
    const bool is_passing =
        sink.reach == Reach::kUnchecked || (sink.reach == Reach::kRead && sink.count <= 1);
    if (is_passing && sink.error > sink.tolerance())
      sink.from_residuals = rules::Trail(sink.ends).share_from_residuals();
  }
  stated.error = is_first_stated ? sinks.front().error : 0;
  constants.judge(inquiry, sinks);
  find_floors(inquiry, sinks, is_first_stated);
  if (is_first_stated && measured_.contains(sinks.front().key()))
    stated.floor = sinks.front().relative_floor();
  for (Sink& sink : sinks) {
    const bool is_stated = is_first_stated && &sink == sinks.data();
    if (sink.non_finite) {
      culprits_.confirm(inquiry, sink);
    } else if (sink.is_judged && decide(inquiry, sink, is_stated ? &stated : nullptr) && is_stated &&
               sink.reach == Reach::kGradient) {
      break;  // its parts would say the same
    }
  }
  if (is_first_stated) explain(inquiry, sinks.front(), stated);
  return stated;
}

Explained SinkJudge::judge_gradients(std::vector<Sink> parts) {
  has_backward_ = pending_.has_backward = true;
  if (parts.empty()) return {};
  Sink whole = whole_of(parts);
  ++backward_passes_;
  last_gradient_ = whole;
  std::ranges::sort(parts, std::greater(), &Sink::error);
  if (parts.size() == 1) parts.clear();
  parts.insert(parts.begin(), std::move(whole));
  return judge(std::move(parts), /*is_first_stated=*/true);
}

std::optional<std::vector<rules::SiteShare>> SinkJudge::blame_bias(const Sink& whole) {
  if (context_.queue.defers()) return std::nullopt;
  const Inquiry::Blamed blamed = Inquiry(context_, tape.get()).blame_bias(whole);
  return blamed.is_confirmed ? blamed.shares : std::vector<rules::SiteShare>();
}

Explained SinkJudge::end_step(std::optional<Sink> output) {
  if (last_gradient_ && last_gradient_->error * backward_passes_ > 1 && !has_fault_ &&
      context_.options.tolerance.empty()) {
    if (std::optional<rules::Cause> cause = rules::diagnose_long_sum(*last_gradient_))
      pending_.add(std::move(*cause));
  }
  last_gradient_.reset();
  backward_passes_ = 0;
  std::vector<Sink> sinks;
  for (auto& [key, sink] : std::exchange(waiting_, {})) {
    const bool is_for_training = sink.reach == Reach::kGradient || sink.reach == Reach::kUnchecked ||
                                 (sink.reach == Reach::kWeight && sink.count > 1);
    sink.is_logged = has_backward_ && !is_for_training;
    sinks.push_back(std::move(sink));
  }
  // The latest first, since it is what the others were computed for.
  std::ranges::sort(
      sinks, {}, [](const Sink& each) { return std::pair(each.is_logged, ~each.ends.front().link->order); });
  const auto kept = std::ranges::find_if(sinks, [&](const Sink& each) {
    return output && !each.non_finite && each.ends.front().link == output->ends.front().link;
  });
  if (kept != sinks.end()) {
    std::rotate(sinks.begin(), kept, kept + 1);
  } else if (output) {
    sinks.insert(sinks.begin(), std::move(*output))->is_judged = false;
  }
  // Gradients that went to other ranks have only been kept where they are off.
  const bool is_first_stated =
      output || (!sinks.empty() && sinks.front().reach == Reach::kGradient && !sinks.front().non_finite);
  Explained stated = judge(std::move(sinks), is_first_stated);

  if (lacked_tape_ && tape.did_not_fit()) context_.report.unseen(unseen::kBlame);
  context_.wants_tape = context_.options.explain || (lacked_tape_ && !tape.did_not_fit());
  samples_.is_on = !std::exchange(lacked_update_, false);
  has_backward_ = has_fault_ = has_spread_part_ = lacked_tape_ = false;
  ++step_;
  tape.begin_step();
  return stated;
}

}  // namespace freebench::handlers
