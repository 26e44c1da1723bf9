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
      filter(options),
      reproducers(options),
      forward_(options.stage != "backward"),
      backward_(options.stage != "forward") {}

std::string Context::reproduce(const Label& label, const Verdict& verdict) {
  try {
    return reproducers.write(label, verdict, rank_);
  } catch (const std::system_error& error) {
    ledger.warn("out: cannot write a reproducer (" + error.code().message() + ')');
    return {};
  }
}

Stage Context::current_stage() {
  const std::optional<intercept::RunningNode> node = intercept::running_node();
  if (!node) return Stage::kForward;
  // Checkpointing repeats forward work within a backward pass, with the graph being recorded.
  const bool recomputes = c10::GradMode::is_enabled() && (node->is_custom || locator.runs_user_code());
  return recomputes ? Stage::kForward : Stage::kBackward;
}

Label Context::label(const intercept::Operator& op) {
  const Stage stage = current_stage();
  std::string alias = stage == Stage::kForward ? host->alias(*op.name, step_) : std::string();
  const std::scoped_lock lock(mutex_);
  if (counts_.size() <= op.id) counts_.resize(op.id + 1);
  return {.op = op.name,
          .ordinal = counts_[op.id].at(static_cast<std::size_t>(stage))++,
          .stage = stage,
          .step = step_,
          .alias = std::move(alias)};
}

bool Context::selects(Label& label) {
  const bool operator_is_selected = filter.selects_operator(label);
  if (!filter.needs_place()) return operator_is_selected;
  if (label.place == nullptr) label.place = locator.here();
  return filter.selects_place(*label.place) && operator_is_selected;
}

void Context::begin_step(std::int64_t step, int rank) {
  locator.end_step();
  const std::scoped_lock lock(mutex_);
  counts_.clear();
  step_ = step;
  rank_ = rank;
  step_is_selected_ = freebench::selects(options.steps, step) && freebench::selects(options.ranks, rank);
}

}  // namespace freebench
