#include <map>
#include <mutex>
#include <sstream>
#include <stdexcept>

#include "intercept/tensors.h"
#include "perturb/layers.h"

namespace freebench {
namespace {

using Layers = std::map<std::string, std::shared_ptr<const Layer>>;

const Layers& built_in() {
  static const Layers layers{
      {"add_noise", perturb::add_noise()},       {"bit_noise", perturb::bit_noise()},
      {"change_value", perturb::change_value()}, {"improve_precision", perturb::improve_precision()},
      {"no_change", perturb::no_change()},       {"to_cpu", perturb::to_cpu()},
  };
  return layers;
}

struct Registry {
  std::mutex mutex;
  Layers layers = built_in();
};

/// Never destroyed: a layer may hold a Python function, and the interpreter is gone by then.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

class FunctionLayer final : public Layer {
 public:
  explicit FunctionLayer(std::function<at::Tensor(at::Tensor)> function) : function_(std::move(function)) {}

  bool perturb(Rerun& rerun) const override {
    bool altered = false;
    for (at::Tensor& input : rerun.inputs) {
      at::Tensor replacement = function_(intercept::copy_of(input));
      if (!replacement.defined()) continue;
      if (replacement.sizes() != input.sizes() || !replacement.is_floating_point()) {
        throw std::invalid_argument(c10::str("a layer must return a floating tensor of shape ", input.sizes(),
                                             ", got ", replacement.scalar_type(), " ", replacement.sizes()));
      }
      input = std::move(replacement);
      altered = true;
    }
    return altered;
  }

 private:
  std::function<at::Tensor(at::Tensor)> function_;
};

}  // namespace

void register_layer(const std::string& name, std::shared_ptr<const Layer> layer) {
  if (name.empty() || name.find(',') != std::string::npos || name == "shadow" || built_in().contains(name)) {
    throw std::invalid_argument("register_layer: the name '" + name +
                                "' is empty, has a comma or is built in; choose another");
  }
  if (layer == nullptr)
    throw std::invalid_argument("register_layer: expected a layer for '" + name + "', got null");
  const std::scoped_lock lock(registry().mutex);
  registry().layers[name].swap(layer);  // the old one dies after the lock is released
}

void register_layer(const std::string& name, std::function<at::Tensor(at::Tensor)> perturb) {
  register_layer(name, std::make_shared<FunctionLayer>(std::move(perturb)));
}

std::shared_ptr<const Layer> perturb::find_layer(const std::string& name) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().layers.find(name);
  return found == registry().layers.end() ? nullptr : found->second;
}

std::vector<std::string> perturb::split_layers(const std::string& perturb) {
  std::vector<std::string> names;
  std::istringstream text(perturb + ',');
  for (std::string name; std::getline(text, name, ',');) names.push_back(name);
  return names;
}

std::vector<std::string> perturb::layer_names() {
  const std::scoped_lock lock(registry().mutex);
  std::vector<std::string> names;
  for (const auto& [name, layer] : registry().layers) names.push_back(name);
  return names;
}

}  // namespace freebench
