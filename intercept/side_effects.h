// Finds out whether a custom operator does more than its schema says.
#pragma once

#include <freebench/host.h>

#include <optional>
#include <unordered_set>

#include "intercept/hook.h"
#include "intercept/replay.h"

namespace freebench::intercept {

/// Listens to the operators that a custom one calls. It may not be run again if any of them communicates,
/// writes a tensor that the custom operator neither made nor declared, draws from a generator of its own, or
/// moves torch's generators in any way that a copy could not follow; nor if it changes the host's state.
class SideEffects final : public Listener {
 public:
  /// Before the real call, after `replay` has been prepared.
  /// Opaque calls within it go to `for_opaque`, to be checked by themselves; it is then not run again either.
  SideEffects(const Call& outer, Replay& replay, Host& host, Listener& for_opaque,
              std::function<void()> before_opaque = nullptr);

  void on_call(Call& call) override;
  OpaqueMode opaque_mode() override { return OpaqueMode::kWhole; }
  std::shared_ptr<BackwardCheck> check_backward(const BackwardCheck::Function& function) override {
    BackwardCheck::Function within = function;
    within.is_within_custom_call = true;
    return for_opaque_.check_backward(within);
  }

  /// After the real call: forbids the repeat of one that had side effects. Returns false if all of its
  /// arithmetic was in opaque calls, which were checked by themselves.
  bool finish();

 private:
  void inspect(const Call& call, std::unordered_set<const c10::StorageImpl*>& given);

  void expect_no_draws();

  Replay& replay_;
  std::function<bool()> has_changed_state_;
  GeneratorStates drawn_;  // after the last kernel that drew
  std::unordered_set<const c10::StorageImpl*> writable_;
  std::unordered_set<const c10::GeneratorImpl*> generators_;
  std::optional<Skip> found_;
  Listener& for_opaque_;
  std::function<void()> before_opaque_;
  bool has_launched_ = false;
  bool has_computed_ = false;
};

}  // namespace freebench::intercept
