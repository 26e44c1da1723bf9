// Saving and restoring random streams.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <span>
#include <vector>

namespace freebench::intercept {

/// The state, at one moment, of the generators that a call may draw from. Use it within an InternalOpsGuard.
class GeneratorStates {
 public:
  GeneratorStates() = default;

  /// The CPU's generator, the device's, and any among `arguments`.
  explicit GeneratorStates(at::Device device, std::span<const c10::IValue> arguments = {});

  /// The same generators as they are now.
  [[nodiscard]] GeneratorStates now() const;
  [[nodiscard]] const std::vector<std::pair<at::Generator, at::Tensor>>& states() const { return states_; }
  void restore() const;
  bool operator==(const GeneratorStates& other) const;

 private:
  void add(at::Generator generator);
  std::vector<std::pair<at::Generator, at::Tensor>> states_;
};

/// Sets the generators to `states`, and on leaving puts back what they held before.
class GeneratorRewindGuard {
 public:
  explicit GeneratorRewindGuard(const GeneratorStates& states) : before_(states.now()) { states.restore(); }
  ~GeneratorRewindGuard() { before_.restore(); }
  GeneratorRewindGuard(const GeneratorRewindGuard&) = delete;
  GeneratorRewindGuard& operator=(const GeneratorRewindGuard&) = delete;

 private:
  GeneratorStates before_;
};

}  // namespace freebench::intercept
