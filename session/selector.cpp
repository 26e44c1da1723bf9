#include "session/selector.h"

#include <c10/core/GradMode.h>

#include "intercept/subclasses.h"

namespace freebench {

Label Selector::label(const Operator& op) {
  Label made = context_.locator.label(op);
  made.layer = layer_;
  return made;
}

void Selector::select_call(const Operator& op, Selection& selection) {
  if (op.skip) return;
  Label& named = selection.label = label(op);
  const bool may_have_vjp = context_.checks(Stage::kBackward) && named.stage == Stage::kForward;
  if (may_have_vjp) {
    named.place = context_.locator.here();
    context_.locator.claim_nodes(named, op);  // this may be the first call in a custom Function
  }
  if (!context_.checks(named.stage)) {
    selection.skip = Skip::kOtherStage;
  } else if (const auto node = intercept::running_node(); named.stage == Stage::kBackward && node &&
                                                          !node->is_custom &&
                                                          !intercept::Subclasses::are_entered()) {
    selection.skip = Skip::kWithinVjp;
  } else {
    selection.skip = excludes(named);
  }
  if (!may_have_vjp || !c10::GradMode::is_enabled() || op.custom || op.is(Family::kOpaque)) return;
  Label later = named;
  later.stage = Stage::kBackward;
  selection.wants_vjp = !excludes(later);
}

void Selector::select_kernels(const Operator& op, c10::function_ref<bool()> updates_chosen_weight,
                              Selection& selection) {
  if (op.skip && !op.is(Family::kComputedFactory) &&
      !(context_.options.trace && op.is(Family::kWrapsKernels)))
    return;
  Label& named = selection.label = label(op);
  selection.named = context_.locator.name(named, op);
  if (named.stage == Stage::kBackward && !context_.checks(Stage::kBackward))
    selection.skip = Skip::kOtherStage;
  if (selection.skip == Skip::kOtherStage || !context_.step_is_selected) return;
  std::optional<Skip> skip = excludes(named);
  // Its forward call was let pass, so the filters must not take it for a call of the same name.
  const bool by_operator = !context_.options.ops.empty();
  if (!skip && (by_operator || scheduler_.depth() == Depth::kSuspects) && selection.named == &op &&
      named.stage == Stage::kBackward && context_.locator.runs_unclaimed_node())
    skip = by_operator ? Skip::kFiltered : Skip::kBudget;
  // The optimizer works outside every module, but the update of a module's weight belongs to that module.
  selection.only_weights = skip == Skip::kFiltered && op.writes && !context_.options.modules.empty() &&
                           context_.filter.selects_operator(named) && updates_chosen_weight();
  selection.skip = selection.only_weights ? std::nullopt : skip;
}

std::optional<Label> Selector::select_collective(const Operator& op) {
  if (!context_.step_is_selected) return std::nullopt;
  Label named = label(op);
  named.place = context_.locator.here();
  return context_.checks(named.stage) && !excludes(named) ? std::optional(named) : std::nullopt;
}

std::optional<Label> Selector::select_backward(const Operator& op, const Source& source) {
  Label named = context_.locator.label(op, Stage::kBackward);
  named.layer = layer_;
  named.place = context_.locator.within(*context_.locator.here(), source);
  return excludes(named) ? std::nullopt : std::optional(named);
}

std::optional<Skip> Selector::excludes(Label& label) {
  Filter& filter = context_.filter;
  const bool is_partial = scheduler_.depth() == Depth::kSuspects;
  bool is_selected = filter.selects_operator(label);
  if (label.place == nullptr &&
      (filter.needs_place() || is_partial || (is_selected && context_.queue.defers())))
    label.place = context_.locator.here();
  if (filter.needs_place()) is_selected = filter.selects_place(*label.place) && is_selected;
  if (!is_selected) return Skip::kFiltered;
  if (is_partial) {
    const std::scoped_lock lock(mutex_);
    const auto places = suspects_.find(label.op);
    if (places == suspects_.end() || !places->second.contains(label.place)) return Skip::kBudget;
  }
  has_selected_ = true;
  return std::nullopt;
}

std::optional<Skip> Selector::excludes(const Operator& op) {
  if (context_.locator.has_aliases() || op.id >= choices_.size()) return std::nullopt;
  std::atomic<Choice>& choice = choices_.at(op.id);
  if (choice == Choice::kUnknown)
    choice = context_.filter.may_select(*op.name) ? Choice::kMaybe : Choice::kNever;
  if (choice == Choice::kNever) return Skip::kFiltered;
  if (scheduler_.depth() != Depth::kSuspects) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  return suspects_.contains(op.name) ? std::nullopt : std::optional(Skip::kBudget);
}

void Selector::begin_step() {
  const std::scoped_lock lock(mutex_);
  if (scheduler_.depth() == Depth::kSuspects) suspects_ = context_.report.suspects();
  has_selected_ = false;
}

}  // namespace freebench
