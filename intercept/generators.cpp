#include "intercept/generators.h"

#include <ATen/Context.h>

#include <algorithm>
#include <cstring>
#include <mutex>

#include "intercept/internal_ops_guard.h"
#include "intercept/traverse.h"

namespace freebench::intercept {
namespace {

at::Tensor state_of(at::Generator generator) {
  const InternalOpsGuard internal;
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

at::Generator copy_of(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.clone();
}

bool are_same(const at::Tensor& a, const at::Tensor& b) {
  return a.nbytes() == b.nbytes() && std::memcmp(a.const_data_ptr(), b.const_data_ptr(), a.nbytes()) == 0;
}

}  // namespace

GeneratorStates::GeneratorStates(at::Device device, bool with_cpu, std::span<const c10::IValue> arguments) {
  if (with_cpu && !device.is_cpu()) add(at::globalContext().defaultGenerator(at::kCPU));
  add(at::globalContext().defaultGenerator(device));
  for (const c10::IValue& argument : arguments) {
    if (argument.isGenerator() && argument.toGenerator().defined()) add(argument.toGenerator());
  }
}

void GeneratorStates::add(const at::Generator& generator) {
  if (std::ranges::count(states_, generator, &State::first) == 0)
    states_.emplace_back(generator, state_of(generator));
}

GeneratorStates GeneratorStates::now() const {
  GeneratorStates current;
  for (const auto& [generator, state] : states_) current.add(generator);
  return current;
}

void GeneratorStates::undo_seeding() const {
  for (auto [generator, before] : states_) {
    const at::Tensor current = state_of(generator);
    if (are_same(current, before)) continue;
    at::Generator seeded = copy_of(generator);
    seeded.set_current_seed(seeded.current_seed());
    if (!are_same(current, state_of(seeded))) continue;
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(before);
  }
}

bool GeneratorStates::operator==(const GeneratorStates& other) const {
  return std::ranges::equal(states_, other.states_, are_same, &State::second, &State::second);
}

PrivateDrawsGuard::PrivateDrawsGuard(const GeneratorStates& states, bool from_states)
    : start_(states), from_states_(from_states), copies_(states.states_.size()) {}

void PrivateDrawsGuard::on_call(Call& call) {
  const Operator& op = call.op();
  // A factory has no tensor to tell its device by, and draws through a kernel that has.
  const std::vector<at::Tensor> tensors = op.draws ? tensors_in(call.values()) : std::vector<at::Tensor>();
  if (tensors.empty()) return call.proceed(this);
  const at::Device device = tensors.front().device();
  const bool fuses_dropout = !device.is_cpu() && op.dropout_rate && !op.composite && !op.custom &&
                             call.values()[*op.dropout_rate].toDouble() > 0;
  if (fuses_dropout) throw Skipped{Skip::kOtherDraws};
  if (!op.generator) return call.proceed(this);

  c10::IValue& argument = call.values()[*op.generator];
  const bool is_given = argument.isGenerator() && argument.toGenerator().defined();
  const at::Generator wanted =
      is_given ? argument.toGenerator() : at::globalContext().defaultGenerator(device);
  const auto known = std::ranges::find(start_.states_, wanted, &GeneratorStates::State::first);
  if (known == start_.states_.end() && !is_given) throw Skipped{Skip::kOtherDraws};
  if (known != start_.states_.end()) {
    at::Generator& copy = copies_[known - start_.states_.begin()];
    if (!copy.defined()) {
      copy = copy_of(wanted);
      if (from_states_) copy.set_state(known->second);
    }
    argument = copy;
  }
  call.proceed(this);
}

bool PrivateDrawsGuard::agrees_with(const GeneratorStates& end) const {
  for (std::size_t i = 0; i < copies_.size(); ++i) {
    if (copies_[i].defined() && !are_same(state_of(copies_[i]), end.states_[i].second)) return false;
  }
  return true;
}

}  // namespace freebench::intercept
