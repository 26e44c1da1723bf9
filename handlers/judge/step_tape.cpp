#include "handlers/judge/step_tape.h"

namespace freebench::handlers {
namespace {

/// To tape an update is to copy all gradients and the optimizer's state. A larger job does so only in the
/// step after one whose state was off.
constexpr std::int64_t kSmallTape = 16 << 20;
/// A program that ends no step would otherwise fill twin_memory with bookkeeping.
constexpr std::size_t kMostKernels = 1 << 17;

}  // namespace

void StepTape::will_run(const perturb::CheckedCall& checked, const perturb::TwinRun& run) {
  grad::Tape* const tape = get();
  if (tape == nullptr) return;
  if (!shadow_.twins.has_room_for(tape->bytes(), checked.replay->device()) ||
      tape->kernels.size() > kMostKernels)
    return give_up();
  if (checked.replay->records_graph()) is_after_backward_ = is_paused_ = false;
  const bool updates =
      checked.op->is(Family::kUpdates) && checked.op->writes && checked.label.stage == Stage::kForward;
  is_paused_ =
      is_paused_ || (is_after_backward_ && updates && tape->bytes() > kSmallTape && !context_.wants_tape);
  if (!is_paused_) tape->will_run(checked, run);
}

grad::TapedKernel* StepTape::ran(const perturb::CheckedCall& checked, const perturb::TwinRun& run) {
  grad::Tape* const tape = get();
  if (tape == nullptr) return nullptr;
  if (is_paused_) {
    for (const perturb::ResultPair& pair : checked.pairs) tape->forget(pair.actual);
    return nullptr;
  }
  return tape->ran(checked, run);
}

void StepTape::give_up() {
  grad::Tape* const tape = get();
  if (tape == nullptr) return;
  next_position_ = tape->end();
  tape_.reset();
  did_not_fit_ = true;
  if (context_.options.explain)
    context_.report.warn(
        "explain: a step's tape does not fit twin_memory; raise that, or use a smaller batch");
}

void StepTape::begin_step() {
  if (tape_) next_position_ = tape_->end();
  if (!shadow_.context.substitutes) tape_.emplace(grad::Tape::Use::kStep, next_position_);
  did_not_fit_ = is_after_backward_ = is_paused_ = false;
}

}  // namespace freebench::handlers
