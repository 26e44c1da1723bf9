// Note [Second runs draw from copies]
// Another thread may be drawing from the program's generators at any time, so they are never set back. A
// second run gets private copies instead, through the `generator` argument of each kernel that draws.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include "intercept/dispatch_frame.h"

namespace freebench::intercept {

/// The state, at one moment, of the generators that a call may draw from.
class GeneratorStates {
 public:
  using State = std::pair<at::Generator, at::Tensor>;

  GeneratorStates() = default;
  /// The device's generator, and any among `arguments`. Code that is not one kernel may use the CPU's too.
  GeneratorStates(at::Device device, bool with_cpu, std::span<const c10::IValue> arguments = {});

  /// The same generators as they are now.
  [[nodiscard]] GeneratorStates now() const;
  [[nodiscard]] const std::vector<State>& states() const { return states_; }
  /// Undoes seeding, which a copy cannot take in the generator's place. Another thread's draws stay.
  void undo_seeding() const;
  bool operator==(const GeneratorStates& other) const;

 private:
  friend class PrivateDrawsGuard;

  void add(const at::Generator& generator);
  std::vector<State> states_;
};

/// While it lives, this thread's operators draw from copies of these generators. One that cannot throws
/// Skipped. Use it within an InternalOpsGuard.
class PrivateDrawsGuard final : private Listener {
 public:
  /// The copies start from `states` or, without `from_states`, from wherever each generator is at its first
  /// draw.
  PrivateDrawsGuard(const GeneratorStates& states, bool from_states);

  /// Whether each copy that has been drawn from is now where its generator was at `end`.
  [[nodiscard]] bool agrees_with(const GeneratorStates& end) const;

 private:
  void on_call(Call& call) override;

  const GeneratorStates& start_;
  bool from_states_;
  std::vector<at::Generator> copies_;  // one per state; undefined until it is needed
  c10::impl::IncludeDispatchKeyGuard hooked_{kHookKey};
  ListenerGuard listening_{this};
};

}  // namespace freebench::intercept
