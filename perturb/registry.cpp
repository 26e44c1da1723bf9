#include <algorithm>
#include <map>
#include <mutex>
#include <stdexcept>

#include "intercept/tensors.h"
#include "perturb/layers.h"

namespace freebench {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::string, perturb::RegisteredLayer> layers;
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
  const std::scoped_lock lock(registry().mutex);
  auto& layers = registry().layers;
  if (name.empty() || name.find(',') != std::string::npos || name == perturb::kShadow ||
      (layers.contains(name) && layers[name].is_built_in)) {
    throw std::invalid_argument("register_layer: the name '" + name +
                                "' is empty, has a comma or is built in; choose another");
  }
  if (layer == nullptr)
    throw std::invalid_argument("register_layer: expected a layer for '" + name + "', got null");
  auto& [key, entry] = *layers.try_emplace(name).first;
  entry.name = key;
  entry.layer.swap(layer);  // the old one dies after the lock is released
}

void register_layer(const std::string& name, std::function<at::Tensor(at::Tensor)> perturb) {
  register_layer(name, std::make_shared<FunctionLayer>(std::move(perturb)));
}

bool perturb::add_layer(const std::string& name, std::shared_ptr<const Layer> layer) {
  register_layer(name, std::move(layer));
  return registry().layers[name].is_built_in = true;
}

bool perturb::add_layer(const std::string& name, const std::shared_ptr<FirstInput>& layer) {
  registry().layers[name].first_input = layer.get();
  return add_layer(name, std::shared_ptr<const Layer>(layer));
}

perturb::RegisteredLayer perturb::find_layer(const std::string& name) {
  const std::scoped_lock lock(registry().mutex);
  return registry().layers.at(name);
}

std::vector<std::string> perturb::layer_names() {
  const std::scoped_lock lock(registry().mutex);
  std::vector<std::string> names{std::string(kShadow)};
  for (const auto& [name, layer] : registry().layers) names.push_back(name);
  std::ranges::sort(names);
  return names;
}

}  // namespace freebench
