#include "handlers/judge/step_tape.h"

namespace freebench::handlers {
namespace {

/// A program that ends no step would otherwise fill the memory with bookkeeping.
constexpr std::size_t kMostKernels = 1 << 17;

}  // namespace

void StepTape::will_run(const perturb::CheckedCall& checked, const perturb::TwinRun& run) {
  grad::Tape* const tape = get();
  if (tape == nullptr) return;
  if (tape->kernels.size() > kMostKernels) return give_up();
  tape->will_run(checked, run);
}

grad::TapedKernel* StepTape::ran(const perturb::CheckedCall& checked, const perturb::TwinRun& run) {
  return get() != nullptr ? get()->ran(checked, run) : nullptr;
}

void StepTape::give_up() {
  grad::Tape* const tape = get();
  if (tape == nullptr) return;
  next_position_ = tape->end();
  tape_.reset();
  did_not_fit_ = true;
  if (context_.options.explain)
    context_.report.warn(
        "explain: a step has too many calls for its tape, or neither memory nor disk has room for that");
}

void StepTape::begin_step() {
  if (tape_) next_position_ = tape_->end();
  if (!shadow_.context.substitutes) tape_.emplace(grad::Tape::Use::kStep, next_position_);
  did_not_fit_ = false;
}

}  // namespace freebench::handlers
