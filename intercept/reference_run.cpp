#include "intercept/reference_run.h"

#include "intercept/operator_cache.h"
#include "intercept/references.h"
#include "intercept/replay.h"
#include "intercept/traverse.h"

namespace freebench::intercept {
namespace {

struct ReferenceListener final : Listener {
  void on_call(Call& call) override {
    const Operator& op = call.op();
    try {
      if (op.skip == Skip::kCollective) throw Skipped{Skip::kCollective};
      if (op.is(Family::kUnsafe) || op.skip == Skip::kSideEffects) throw Skipped{Skip::kSideEffects};
      for (std::size_t i = 0; i < op.arguments.size(); ++i) {
        c10::IValue& value = call.values()[i];
        widen(op.arguments[i], op.is(Family::kComputedFactory), was_double, at::kDouble, value);
        if (op.arguments[i].is_fixed)
          value = map_tensors(value, [](const at::Tensor& each) { return each.to(at::kFloat); });
      }
      const std::shared_ptr<const Reference> reference = op.reference->get();
      if (!reference) return call.proceed();
      std::vector<c10::IValue> results = (*reference)({*op.schema, call.values(), {}});
      complete_results(op, results);
      call.answer(results);
    } catch (const Skipped& skipped) {
      stopped = kSkipNames.at(static_cast<std::size_t>(skipped.reason));
      throw std::runtime_error(stopped);  // it must pass through torch
    }
  }

  bool was_double = false;
  std::string stopped;
};

}  // namespace

std::string run_as_reference(const std::function<void()>& work, bool was_double) {
  const auto listener = std::make_shared<ReferenceListener>();
  listener->was_double = was_double;
  const ListenerHandle handle(listener);
  try {
    work();
  } catch (const std::exception&) {
    if (listener->stopped.empty()) throw;
  }
  return listener->stopped;
}

bool has_reference(const std::string& op) { return ReferenceSlot::of(op).is_set(); }

}  // namespace freebench::intercept
