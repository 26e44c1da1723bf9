#include "session/context.h"

#include <c10/core/GradMode.h>

#include "report/patterns.h"

namespace freebench {

Context::Context(Options chosen, std::shared_ptr<Host> front, Place fallback)
    : options(std::move(chosen)),
      host(std::move(front)),
      locator(*host, std::move(fallback)),
      ledger({.locate = [this] { return locator.here(); },
              .warn = [this](const std::string& message) { host->warn(message); },
              .flagged =
                  [this](const Label& label, const Verdict& verdict) {
                    host->flagged({.call = label.alias + '.' + name_of(label.stage),
                                   .step = label.step,
                                   .index = verdict.index,
                                   .error = verdict.error,
                                   .sign_flipped = verdict.sign_flipped,
                                   .dtype = verdict.dtype,
                                   .shape = verdict.shape});
                  },
              .reproduce = [this](const Label& label,
                                  const Verdict& verdict) { return reproduce(label, verdict); }},
             options.ignore),
      destination(options.out, ledger),
      agenda(ledger),
      pace(options.budget.value, ledger, agenda),
      filter(options),
      reproducers(options, destination),
      forward_(options.stage != "backward"),
      backward_(options.stage != "forward"),
      has_aliases_(host->has_aliases()) {}

std::string Context::reproduce(const Label& label, const Verdict& verdict) {
  std::string file;
  destination.try_writing([&] { file = reproducers.write(label, verdict, rank_); });
  return file;
}

Stage Context::current_stage() {
  const std::optional<intercept::RunningNode> node = intercept::running_node();
  if (!node) return Stage::kForward;
  // Checkpointing repeats forward work within a backward pass, with the graph being recorded.
  const bool recomputes = c10::GradMode::is_enabled() && (node->is_custom || locator.runs_user_code());
  return recomputes ? Stage::kForward : Stage::kBackward;
}

Label Context::label(const intercept::Operator& op, Stage stage) {
  std::string alias = has_aliases_ && stage == Stage::kForward ? host->alias(*op.name, step_) : std::string();
  const std::scoped_lock lock(mutex_);
  if (counts_.size() <= op.id) counts_.resize(op.id + 1);
  return {.op = op.name,
          .ordinal = counts_[op.id].at(static_cast<std::size_t>(stage))++,
          .stage = stage,
          .step = step_,
          .alias = std::move(alias)};
}

std::optional<Skip> Context::excludes(Label& label) {
  bool is_selected = filter.selects_operator(label);
  if (label.place == nullptr &&
      (filter.needs_place() || depth_ == Depth::kSuspects || (is_selected && agenda.defers())))
    label.place = locator.here();
  if (filter.needs_place()) is_selected = filter.selects_place(*label.place) && is_selected;
  if (!is_selected) return Skip::kFiltered;
  if (depth_ == Depth::kSuspects) {
    const std::scoped_lock lock(mutex_);
    const auto places = suspects_.find(label.op);
    if (places == suspects_.end() || !places->second.contains(label.place)) return Skip::kBudget;
  }
  is_engaged_ = true;
  return std::nullopt;
}

std::optional<Skip> Context::excludes(const intercept::Operator& op) {
  if (has_aliases_ || op.id >= choices_.size()) return std::nullopt;
  std::atomic<Choice>& choice = choices_.at(op.id);
  if (choice == Choice::kUnknown) choice = filter.may_select(*op.name) ? Choice::kMaybe : Choice::kNever;
  if (choice == Choice::kNever) return Skip::kFiltered;
  if (depth_ != Depth::kSuspects) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  return suspects_.contains(op.name) ? std::nullopt : std::optional(Skip::kBudget);
}

void Context::begin_step(std::int64_t step, int rank) {
  const bool is_selected = selects(options.steps, step) && selects(options.ranks, rank);
  const Depth depth = pace.begin_step(is_selected);
  locator.end_step();
  const std::scoped_lock lock(mutex_);
  std::ranges::fill(counts_, std::array<std::int64_t, 2>{});
  if (depth == Depth::kSuspects) suspects_ = ledger.suspects();
  step_ = step;
  rank_ = rank;
  depth_ = depth;
  step_skip_ = is_selected ? Skip::kBudget : Skip::kFiltered;
  is_engaged_ = false;
}

}  // namespace freebench
