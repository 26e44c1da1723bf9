// Decides which of a step's kernels go on the tape.
#pragma once

#include "grad/tape.h"
#include "handlers/context.h"

namespace freebench::handlers {

/// Use it within Shadow::exclusively.
class StepTape {
 public:
  StepTape(Context& context, perturb::Shadow& shadow) : context_(context), shadow_(shadow) { begin_step(); }

  /// Null in a step that defers, and once the tape has been given up.
  [[nodiscard]] grad::Tape* get() { return tape_ && !context_.queue.defers() ? &*tape_ : nullptr; }
  [[nodiscard]] bool did_not_fit() const { return did_not_fit_; }

  /// As those of Tape.
  void will_run(const perturb::CheckedCall& checked, const perturb::TwinRun& run);
  grad::TapedKernel* ran(const perturb::CheckedCall& checked, const perturb::TwinRun& run);

  /// Memory is short.
  void give_up();
  void begin_step();

 private:
  Context& context_;
  perturb::Shadow& shadow_;
  std::optional<grad::Tape> tape_;
  std::size_t next_position_ = 0;
  bool did_not_fit_ = false;
};

}  // namespace freebench::handlers
