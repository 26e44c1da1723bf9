#include "rules/nan_origins.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "rules/error_state.h"
#include "rules/excuses.h"
#include "rules/growth.h"

namespace freebench::rules {
namespace {

bool has_done_harm(const NanOrigin& origin) {
  return std::ranges::any_of(origin.reached, [](Reach each) { return each <= Reach::kWeight; });
}

/// Whether a smaller loss scale may mend it.
bool may_be_scaled_overflow(const NanOrigin& origin) {
  if (origin.source == NanSource::kOtherRank) return true;
  if (origin.source != NanSource::kComputed || origin.label.stage != Stage::kBackward) return false;
  if (const std::shared_ptr<Cause> cause = origin.cause.lock()) return cause->kind == Kind::kOverflow;
  // A fused kernel's infinity may have become a NaN within it.
  const bool is_fused = origin.op->custom || origin.op->is(Family::kFewDtypes) ||
                        origin.op->is(Family::kOpaque) || origin.op->is(Family::kProducts);
  const bool is_only_nan = origin.counts && origin.counts->infinite == 0 && !is_fused;
  return !is_only_nan && (origin.precision->largest <= kFloat16.largest || origin.op->is(Family::kOpaque) ||
                          is_large(origin.largest_input, *origin.precision));
}

}  // namespace

const char* name_of(Reach reach) {
  constexpr std::array kNames{"",           "loss",   "gradient",    "weight",
                              "value read", "output", "kept tensor", "unchecked call"};
  return kNames.at(static_cast<std::size_t>(reach));
}

Finiteness finiteness_of(const Extremes& values) {
  if (values.has_nan) return Finiteness::kNan;
  if (std::isinf(values.above)) return Finiteness::kInfinity;
  return std::isinf(values.below) ? Finiteness::kMinusInfinity : Finiteness::kFinite;
}

std::shared_ptr<NanOrigin> NanOrigins::begin(const ScannedCall& call, const ScannedTensor& tensor,
                                             Finiteness held) {
  Label label = tensor.allocation ? *tensor.allocation : call.label;
  label.step = call.label.step;
  return of_this_step_[site_of(label)] =
             std::make_shared<NanOrigin>(NanOrigin{.label = label,
                                                   .op = call.op,
                                                   .source = tensor.source,
                                                   .held = held,
                                                   .precision = tensor.precision,
                                                   .shape = tensor.shape,
                                                   .order = ++count_,
                                                   .is_skipped = scaler_skips_,
                                                   .follows_scaled_seed = is_scaled_,
                                                   .batch = call.batch});
}

bool NanOrigins::is_mask(const NanOrigin& origin) const {
  return origin.held == Finiteness::kMinusInfinity &&
         (origin.source == NanSource::kConstant || harmless_.contains(site_of(origin.label)));
}

Finiteness NanOrigins::read(const ScannedCall& call, const ScannedTensor& input) {
  StorageState& storage = *input.storage;
  // A composite operator saves values that no scan has seen.
  const auto forward = input.source == NanSource::kSaved
                           ? in_forward_.find({call.label.op, Stage::kForward, call.label.place})
                           : in_forward_.end();
  if (!input.values) {
    if (forward != in_forward_.end() && !storage.origin)
      storage = {.held = forward->second->held, .origin = forward->second};
    return storage.held;
  }
  const Finiteness held = finiteness_of(*input.values);
  if (held == Finiteness::kFinite && input.covers_storage) storage = {};
  storage.largest = largest_of(*input.values, *input.precision);
  const NanOrigin* given =
      held != Finiteness::kFinite && !storage.is_written ? storage.origin.get() : nullptr;
  // One tensor may hold the batches of many steps. The rehearsal of a compiled region knows the better line.
  const bool is_another_batch =
      given != nullptr && given->source == NanSource::kBatch && given->label.step != call.label.step;
  const bool is_rehearsed = given != nullptr && given->op->is(Family::kOpaque) && given->reached.empty();
  if (held > storage.held || is_another_batch || is_rehearsed) {
    storage.held = held;
    const bool is_from_forward =
        forward != in_forward_.end() && (!is_mask(*forward->second) || held == Finiteness::kMinusInfinity);
    storage.origin = is_from_forward ? forward->second : begin(call, input, held);
  }
  return held;
}

void NanOrigins::add_input(const ScannedCall& call, const ScannedTensor& each, Seen& seen) {
  StorageState& storage = *each.storage;
  const Finiteness held = read(call, each);
  seen.largest_input = std::max(seen.largest_input, storage.largest);
  if (held == Finiteness::kFinite) return;
  reach(storage, each.reaches);
  if (each.reaches == Reach::kModelInput && storage.origin->label.step == call.label.step)
    storage.origin->batch = call.batch;
  // Of two that are as bad, the earlier one has spoilt the later.
  if (const std::tuple rank(!is_mask(*storage.origin), held, -storage.origin->order);
      !seen.inherited || rank > seen.worst) {
    seen.worst = rank;
    seen.inherited = storage.origin;
  }
}

void NanOrigins::add_result(const ScannedCall& call, const ScannedTensor& each, Seen& seen) {
  auto& [inherited, made, worst, largest_input, is_news] = seen;
  StorageState& storage = *each.storage;
  const Finiteness held = each.values ? finiteness_of(*each.values) : std::get<Finiteness>(worst);
  if (held == Finiteness::kFinite) {
    if (inherited) inherited->was_harmless = true;
    if (each.covers_storage) storage = {};
    storage.largest = each.values ? largest_of(*each.values, *each.precision) : largest_input;
    return;
  }
  const bool inherits = inherited && (std::get<bool>(worst) || held == Finiteness::kMinusInfinity);
  if (inherits && held == Finiteness::kNan && inherited->held != held && !inherited->became_nan)
    inherited->became_nan = call.label;
  if (!inherits && (!made || made->held < held)) {
    const auto known = harmless_.find(site_of(call.label));
    is_news = known == harmless_.end() || known->second < held;
    made = begin(call, each, held);
    made->largest_input = largest_input;
    if (inherited) made->mask = inherited->label;
    if (held != Finiteness::kNan && !made->may_be_deliberate()) unused_ = made;
  }
  const bool keeps_its_own = !each.covers_storage && storage.origin && storage.held >= held &&
                             storage.origin->label.step == call.label.step;
  if (!keeps_its_own) storage = {.held = held, .origin = inherits ? inherited : made, .is_written = true};
  if (each.may_be_loss && storage.origin->source == NanSource::kComputed) {
    losses_.try_emplace(site_of(storage.origin->label), storage);
    unused_ = storage.origin;
  }
  reach(storage, each.reaches);
}

void NanOrigins::reach_skipped_losses() {
  for (const auto& [site, loss] : std::exchange(losses_, {})) {
    const bool is_harmless =
        loss.held == Finiteness::kNan ? loss.origin->was_harmless : loss.origin->may_be_deliberate();
    if (!is_harmless) reach(loss, Reach::kLoss);
  }
}

std::shared_ptr<NanOrigin> NanOrigins::add(const ScannedCall& call) {
  Seen seen;
  for (const ScannedTensor& each : call.tensors)
    each.is_result ? add_result(call, each, seen) : add_input(call, each, seen);
  if ((seen.made || seen.inherited) && call.label.stage == Stage::kForward)
    in_forward_[site_of(call.label)] = seen.made ? seen.made : seen.inherited;
  return seen.is_news ? seen.made : nullptr;
}

void NanOrigins::exchanged(const ScannedCall& call) {
  StorageState own;
  for (const ScannedTensor& each : call.tensors) {
    StorageState& storage = *each.storage;
    if (!storage.origin) continue;
    // A bucket is never written whole, and so would keep what it once held.
    if (storage.origin->label.step != call.label.step && !storage.origin->reached.contains(Reach::kWeight)) {
      storage = {};
    } else if (!each.is_result) {
      reach(storage, each.reaches);
      if (storage.held > own.held) own = storage;
    }
  }
  for (const ScannedTensor& each : call.tensors) {
    if (each.is_result && own.held > each.storage->held) *each.storage = own;
  }
}

void NanOrigins::scaler_ran(std::optional<double> scale) {
  scale_ = scale.value_or(scale_.value_or(HUGE_VAL));
}

bool NanOrigins::reach(const StorageState& storage, Reach what) {
  NanOrigin& origin = *storage.origin;
  const bool is_computed = origin.source == NanSource::kComputed;
  const bool is_nan = storage.held == Finiteness::kNan;
  const bool is_given = origin.source == NanSource::kBatch || origin.source == NanSource::kWeight;
  bool counts = what != Reach::kNothing;
  if (what == Reach::kWeight)  // it may be initialised later, or hold a mask
    counts = origin.source != NanSource::kUninitialised &&
             (is_computed || storage.held != Finiteness::kMinusInfinity);
  if (what == Reach::kRead) counts = is_nan ? is_computed || is_given : is_computed && !origin.mask;
  if (what == Reach::kOutput) counts = is_nan ? is_computed || is_given : !origin.may_be_deliberate();
  if (what == Reach::kKept || what == Reach::kUnchecked) counts = !origin.may_be_deliberate();
  if (counts && origin.reached.insert(what).second && what != Reach::kModelInput && !origin.is_entered &&
      std::ranges::count(due_, storage.origin) == 0)
    due_.insert(std::ranges::upper_bound(due_, origin.order, {}, &NanOrigin::order), storage.origin);
  return counts;
}

const char* NanOrigins::excuse_of(const NanOrigin& origin) const {
  if (!has_done_harm(origin) && has_backward_) return kOnlyRead;
  const bool seems_skipped = (scale_ > 1 || (is_scaled_ && !were_kept_)) &&
                             !origin.reached.contains(Reach::kLoss) &&
                             !origin.reached.contains(Reach::kWeight);
  // A stack goes on with the scaled gradients after backward has ended.
  if (origin.is_skipped ||
      (seems_skipped && origin.follows_scaled_seed && origin.label.stage == Stage::kForward &&
       !has_done_harm(origin)) ||
      ((has_skipped_ || seems_skipped) && may_be_scaled_overflow(origin)))
    return kScalerSkipped;
  return origin.source == NanSource::kOtherRank ? kFromAnotherRank : "";
}

Verdict NanOrigins::verdict(const NanOrigin& origin) const {
  Verdict verdict = describe(origin);
  verdict.excuse = excuse_of(origin);
  return verdict;
}

void NanOrigins::end_step() {
  for (const std::shared_ptr<NanOrigin>& origin : std::exchange(due_, {})) {
    const std::string_view excuse = excuse_of(*origin);
    origin->is_entered = excuse.empty() || excuse == kFromAnotherRank;
    origin->snapshot.reset();
    origin->batch.reset();
  }
  for (const auto& [site, origin] : std::exchange(of_this_step_, {})) {
    if (!has_done_harm(*origin)) harmless_[site] = std::max(harmless_[site], origin->held);
    origin->snapshot.reset();
    origin->batch.reset();
  }
  in_forward_.clear();
  has_backward_ = has_skipped_ = is_scaled_ = were_kept_ = false;
}

}  // namespace freebench::rules
