#include "shadow/shadow.h"

#include <cmath>

#include "compare/chunks.h"

namespace freebench::shadow {

Shadow::Shadow(const Options& options, Ledger& counts, Reproducers& files, Updates::Relocate relocate)
    : fixes(options.handler == "fix"),
      ledger(counts),
      reproducers(files),
      twins(options.twin_memory.bytes),
      tape(options, counts),
      updates(std::move(relocate)) {
  if (options.twin_dtype != "auto") dtype_ = options.twin_dtype == "float32" ? at::kFloat : at::kDouble;
}

at::ScalarType Shadow::dtype(at::Device device, at::ScalarType first_seen) {
  if (dtype_) return *dtype_;
  if (device.is_cpu()) return at::kDouble;  // and stay open: a program prepares its data on the CPU
  // float64 is slow on most accelerators, and a model of 16-bit weights gains little from it.
  dtype_ = c10::isReducedFloatingType(first_seen) ? at::kFloat : compare::widest_dtype(device);
  twins.drop_if([](const Twin& /*twin*/) { return true; });
  return *dtype_;
}

void Shadow::bypass(const intercept::Argument& argument, const at::Tensor& tensor, bool loses_trail) {
  const Twin* twin = twins.peek(tensor);
  if (twin == nullptr) return;
  if (loses_trail && argument.use != intercept::Argument::Use::kOut && !twin->trace.decision) {
    const std::shared_ptr<Cause>& cause = twin->trace.cause;
    // An infinity may be a mask, and gradient noise has no scale here to be judged against.
    const bool is_doubtful =
        cause && (cause->is_gradient_noise || (cause->may_be_deliberate && !twin->trace.is_finite()));
    if (!is_doubtful) tape.reach(twin->trace, "unchecked call");
  }
  if (argument.use != intercept::Argument::Use::kRead) twins.drop(tensor);
}

void Shadow::read(const at::Tensor& tensor) {
  if (const Twin* twin = twins.peek(tensor)) tape.reach(twin->trace, twin->is_loss ? "loss" : "value read");
}

void Shadow::end_backward() {
  double squares = 0;
  double count = 0;
  twins.for_each([&](const Twin& twin) {
    if (!twin.is_gradient) return;
    squares += twin.trace.norm * twin.trace.norm;
    count += static_cast<double>(twin.trace.count);
  });
  twins.for_each([&](Twin& twin) {
    if (!twin.is_gradient) return;
    tape.reach(twin.trace, "gradient", std::sqrt(squares / count * static_cast<double>(twin.trace.count)));
    twin.is_gradient = !fixes;
  });
  twins.drop_if([](const Twin& twin) { return twin.is_gradient; });
}

void Shadow::end_step() {
  twins.for_each([&](const Twin& twin) {
    const Trace& trace = twin.trace;
    if (!trace.cause || twin.is_internal || twin.is_gradient) return;
    if (!twin.is_loss && trace.cause->may_be_deliberate && !trace.is_finite()) return;
    const char* unless_loss = twin.is_state ? "weight" : "kept tensor";
    tape.reach(trace, twin.is_loss ? "loss" : unless_loss);
  });
  if (fixes) {
    twins.for_each([](Twin& twin) { twin.trace = {}; });
  }
  updates.end_step(twins, tape);
  twins.drop_if([&](const Twin& /*twin*/) { return !fixes; });
  history.end_step();
  tape.settle();
}

}  // namespace freebench::shadow
