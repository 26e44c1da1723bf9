#include "intercept/first_computation.h"

#include <algorithm>

#include "intercept/hook.h"
#include "intercept/listener_registry.h"

namespace freebench::intercept {
namespace {

class FirstComputation final : public Listener {
 public:
  explicit FirstComputation(std::function<void()> begin) : begin_(std::move(begin)) {}

  Interest interest_in(const Operator& op) override {
    return op.skip || op.may_alias || op.is(Family::kOverwrites) ? Interest::kNone : Interest::kCall;
  }

  void on_call(Call& call) override {
    const auto is_floating = [](const c10::IValue& each) {
      return each.isTensor() && each.toTensor().defined() && each.toTensor().is_floating_point();
    };
    if (!call.has_subclass() && std::ranges::any_of(call.values(), is_floating)) begin_();
    const std::shared_ptr<Listener> next = listener_registry::current();
    const bool is_wanted = next && next.get() != this && next->interest_in(call.op()) == Interest::kCall;
    is_wanted ? next->on_call(call) : call.proceed();
  }

 private:
  std::function<void()> begin_;
};

}  // namespace

void before_first_computation(std::function<void()> begin) {
  static auto* const handle = new std::optional<ListenerHandle>();  // it outlives the host
  handle->reset();
  if (begin) handle->emplace(std::make_shared<FirstComputation>(std::move(begin)));
}

}  // namespace freebench::intercept
