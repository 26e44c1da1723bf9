// Finds out whether a custom operator does more than its schema says.
#pragma once

#include <optional>
#include <unordered_set>

#include "intercept/hook.h"
#include "intercept/replay.h"

namespace freebench::intercept {

/// Listens to the operators that a custom one calls. It may not be run again if any of them communicates,
/// writes a tensor that the custom operator neither made nor declared, or draws from a generator of its own.
class SideEffects final : public Listener {
 public:
  /// Before the real call.
  explicit SideEffects(const Call& outer);

  void on_call(Call& call) override;

  [[nodiscard]] std::optional<Skip> found() const { return found_; }

 private:
  void inspect(const Call& call, std::unordered_set<const c10::StorageImpl*>& given);

  std::unordered_set<const c10::StorageImpl*> writable_;
  std::unordered_set<const c10::GeneratorImpl*> generators_;
  std::optional<Skip> found_;
};

}  // namespace freebench::intercept
