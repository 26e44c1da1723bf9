// The built-in layers, and the registry that holds them beside the users'.
#pragma once

#include <freebench/layer.h>

#include <memory>
#include <string>
#include <vector>

namespace freebench::perturb {

std::shared_ptr<const Layer> add_noise();
std::shared_ptr<const Layer> bit_noise();
std::shared_ptr<const Layer> change_value();
std::shared_ptr<const Layer> improve_precision();
std::shared_ptr<const Layer> no_change();
std::shared_ptr<const Layer> to_cpu();

/// Null for an unknown name.
std::shared_ptr<const Layer> find_layer(const std::string& name);
std::vector<std::string> layer_names();

/// The names in a value of `perturb`.
std::vector<std::string> split_layers(const std::string& perturb);

/// No built-in layer draws random numbers.
class BuiltIn : public Layer {
 public:
  explicit BuiltIn(Expectation expectation) : expectation_(expectation) {}
  [[nodiscard]] Expectation expectation() const final { return expectation_; }
  [[nodiscard]] bool draws() const final { return false; }

 private:
  Expectation expectation_;
};

/// Replaces the first input for which a function returns a defined tensor.
class FirstInput final : public BuiltIn {
 public:
  using Alter = at::Tensor (*)(const at::Tensor&);
  explicit FirstInput(Alter alter) : BuiltIn(Expectation::kNearby), alter_(alter) {}

  bool perturb(Rerun& rerun) const override {
    for (at::Tensor& input : rerun.inputs) {
      if (input.numel() == 0) continue;
      if (at::Tensor altered = alter_(input); altered.defined()) {
        input = std::move(altered);
        return true;
      }
    }
    return false;
  }

 private:
  Alter alter_;
};

}  // namespace freebench::perturb
