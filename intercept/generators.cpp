#include "intercept/generators.h"

#include <ATen/Context.h>

#include <algorithm>
#include <cstring>
#include <mutex>

namespace freebench::intercept {

GeneratorStates::GeneratorStates(at::Device device, std::span<const c10::IValue> arguments) {
  add(at::globalContext().defaultGenerator(at::kCPU));
  if (!device.is_cpu()) add(at::globalContext().defaultGenerator(device));
  for (const c10::IValue& argument : arguments) {
    if (argument.isGenerator() && argument.toGenerator().defined()) add(argument.toGenerator());
  }
}

void GeneratorStates::add(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  states_.emplace_back(generator, generator.get_state());
}

GeneratorStates GeneratorStates::now() const {
  GeneratorStates current;
  for (const auto& [generator, state] : states_) current.add(generator);
  return current;
}

void GeneratorStates::restore() const {
  for (auto [generator, state] : states_) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(state);
  }
}

bool GeneratorStates::operator==(const GeneratorStates& other) const {
  return std::ranges::equal(states_, other.states_, [](const auto& a, const auto& b) {
    return a.second.nbytes() == b.second.nbytes() &&
           std::memcmp(a.second.const_data_ptr(), b.second.const_data_ptr(), a.second.nbytes()) == 0;
  });
}

}  // namespace freebench::intercept
