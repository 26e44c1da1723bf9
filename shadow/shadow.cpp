#include "shadow/shadow.h"

#include <cmath>

#include "compare/chunks.h"

namespace freebench::shadow {

namespace {

const std::string kWork = "the shadow";

}  // namespace

Shadow::Shadow(const Options& options, Ledger& counts, Agenda& work, Reproducers& files,
               Updates::Relocate relocate)
    : fixes(options.handler == "fix"),
      ledger(counts),
      agenda(work),
      reproducers(files),
      twins(options.twin_memory.bytes, work),
      tape(options, counts),
      updates(std::move(relocate)),
      checks_every_step_(options.steps.empty() && options.budget.value == 0) {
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
  if (loses_trail && argument.use != intercept::Argument::Use::kOut) {
    agenda.then(kWork, [this, trace = twin->trace] {
      const std::shared_ptr<Cause>& cause = trace->cause;
      // An infinity may be a mask, and gradient noise has no scale here to be judged against.
      const bool is_doubtful =
          cause && (cause->is_gradient_noise || (cause->may_be_deliberate && !trace->is_finite()));
      if (!is_doubtful && !trace->decision) tape.reach(*trace, "unchecked call");
    });
  }
  if (argument.use != intercept::Argument::Use::kRead) twins.drop(tensor);
}

void Shadow::transfer(std::span<const at::Tensor> sent, std::span<const at::Tensor> received,
                      bool sums_gradients) {
  static const intercept::Argument read;
  for (const at::Tensor& tensor : sent) {
    const Twin* twin = twins.peek(tensor);
    if (twin != nullptr && twin->is_gradient) {
      sent_gradients_.push_back(twin->trace);
    } else {
      bypass(read, tensor, /*loses_trail=*/true);
    }
  }
  for (const at::Tensor& tensor : received) twins.drop(tensor);
  if (sums_gradients) agenda.then(kWork, [this] { tape.received_gradients(); });
}

void Shadow::read(const at::Tensor& tensor) {
  if (const Twin* twin = twins.peek(tensor))
    agenda.then(kWork, [this, trace = twin->trace, is_loss = twin->is_loss] {
      tape.reach(*trace, is_loss ? "loss" : "value read");
    });
}

void Shadow::judge_gradients(std::span<const std::shared_ptr<Trace>> gradients) {
  double squares = 0;
  double count = 0;
  for (const std::shared_ptr<Trace>& trace : gradients) {
    squares += trace->norm * trace->norm;
    count += static_cast<double>(trace->count);
  }
  for (const std::shared_ptr<Trace>& trace : gradients)
    tape.reach(*trace, "gradient", std::sqrt(squares / count * static_cast<double>(trace->count)));
}

void Shadow::end_backward() {
  std::vector<std::shared_ptr<Trace>> gradients = std::exchange(sent_gradients_, {});
  twins.for_each([&](Twin& twin) {
    if (!twin.is_gradient) return;
    gradients.push_back(twin.trace);
    twin.is_gradient = !fixes;
  });
  twins.drop_if([](const Twin& twin) { return twin.is_gradient; });
  agenda.then(kWork, [this, gradients = std::move(gradients)] { judge_gradients(gradients); });
}

void Shadow::end_step() {
  if (!sent_gradients_.empty()) end_backward();
  const std::vector<Sampled> state = fixes ? std::vector<Sampled>() : sample_state(twins, agenda.readout());
  agenda.settle();
  twins.for_each([&](const Twin& twin) {
    const Trace& trace = *twin.trace;
    if (!trace.cause || twin.is_internal || twin.is_gradient) return;
    if (!twin.is_loss && trace.cause->may_be_deliberate && !trace.is_finite()) return;
    const char* unless_loss = twin.is_state ? "weight" : "kept tensor";
    tape.reach(trace, twin.is_loss ? "loss" : unless_loss);
  });
  if (fixes) {
    twins.for_each([](Twin& twin) { *twin.trace = {}; });
  }
  updates.end_step(state, tape);
  if (fixes) {
    twins.drop_if([](const Twin& twin) { return twin.is_copy; });
  } else {
    twins.start_afresh(checks_every_step_);
  }
  history.end_step();
  tape.settle();
}

}  // namespace freebench::shadow
