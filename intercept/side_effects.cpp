#include "intercept/side_effects.h"

#include "intercept/references.h"
#include "intercept/tensors.h"
#include "intercept/traverse.h"

namespace freebench::intercept {

SideEffects::SideEffects(const Call& outer, Replay& replay, Host& host, Listener& for_opaque,
                         std::function<void()> before_opaque)
    : replay_(replay),
      drawn_(replay.generators()),
      for_opaque_(for_opaque),
      before_opaque_(std::move(before_opaque)) {
  for (std::size_t i = 0; i < outer.values().size(); ++i) {
    const c10::IValue& value = outer.values()[i];
    if (value.isGenerator()) generators_.insert(value.toGenerator().unsafeGetGeneratorImpl());
    if (outer.op().arguments[i].use == Argument::Use::kRead) continue;
    for_each_tensor(value, [&](const at::Tensor& tensor) { writable_.insert(storage_of(tensor)); });
  }
  // Its own kernels may call NCCL, which no operator shows.
  if (!replay.device().is_cpu() && host.rank()) replay.forbid_repeat(Skip::kMayCommunicate);
  // What a device's kernel reaches on the host is managed or pinned memory, which a copy would not be.
  const auto is_on_host = [](const Operand& each) { return each.tensor.is_cpu() && each.tensor.dim() > 0; };
  if (!replay.device().is_cpu() && std::ranges::any_of(replay.operands(), is_on_host))
    replay.forbid_repeat(Skip::kSideEffects);
  if (outer.opaque() == nullptr) has_changed_state_ = host.note_state();
}

void SideEffects::inspect(const Call& call, std::unordered_set<const c10::StorageImpl*>& given) {
  const Operator& op = call.op();
  if (op.skip == Skip::kCollective || op.skip == Skip::kSideEffects) found_ = op.skip;
  for (std::size_t i = 0; i < call.values().size(); ++i) {
    const c10::IValue& value = call.values()[i];
    if (value.isGenerator() && !generators_.contains(value.toGenerator().unsafeGetGeneratorImpl())) {
      found_ = found_.value_or(Skip::kSideEffects);
    }
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      given.insert(storage_of(tensor));
      if (op.arguments[i].use != Argument::Use::kRead && !writable_.contains(storage_of(tensor))) {
        found_ = found_.value_or(Skip::kSideEffects);
      }
    });
  }
}

/// Whoever drew since then is another thread, or code that bypasses the dispatcher: the two look alike.
void SideEffects::expect_no_draws() {
  if (drawn_.now() != drawn_) found_ = found_.value_or(Skip::kOtherDraws);
}

bool SideEffects::finish() {
  if (has_changed_state_ && has_changed_state_()) replay_.forbid_repeat(Skip::kSideEffects);
  expect_no_draws();
  if (found_) replay_.forbid_repeat(*found_);
  return !has_launched_ || has_computed_ || replay_.op().reference->is_set();
}

void SideEffects::on_call(Call& call) {
  if (call.opaque() != nullptr) {
    if (!std::exchange(has_launched_, true) && before_opaque_) before_opaque_();
    found_ = found_.value_or(Skip::kSideEffects);
    return for_opaque_.on_call(call);
  }
  has_computed_ = has_computed_ || (!call.op().skip && !call.op().may_alias);
  const bool lifts = call.op().is(Family::kLiftsLiteral);
  const auto unless_too_deep = [&](const auto& work) {
    try {
      work();
    } catch (const std::length_error&) {
      found_ = Skip::kSideEffects;
    }
  };
  std::unordered_set<const c10::StorageImpl*> given;
  unless_too_deep([&] { inspect(call, given); });
  const bool draws = call.op().draws && !call.op().custom;
  if (draws) expect_no_draws();
  call.proceed(call.op().custom ? this : nullptr);
  if (draws) drawn_ = drawn_.now();
  unless_too_deep([&] {
    for (const c10::IValue& result : call.values()) {
      for_each_tensor(result, [&](const at::Tensor& tensor) {
        if (lifts || !given.contains(storage_of(tensor))) writable_.insert(storage_of(tensor));
      });
    }
  });
}

}  // namespace freebench::intercept
