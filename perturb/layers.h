// The registry of layers, and what the built-in ones share.
#pragma once

#include <freebench/layer.h>

#include <memory>
#include <string>
#include <vector>

#include "compare/measures.h"

namespace freebench::perturb {

/// The one value of `perturb` that is no Layer: it carries values from call to call.
inline constexpr std::string_view kShadow = "shadow";

class FirstInput;

struct RegisteredLayer {
  std::string_view name;  ///< lasts for the life of the process
  std::shared_ptr<const Layer> layer;
  bool is_built_in = false;
  const FirstInput* first_input = nullptr;  ///< the same layer, if it is of that kind
};

/// Registers a built-in layer: `const bool kName = add_layer("name", ...);`
bool add_layer(const std::string& name, std::shared_ptr<const Layer> layer);
bool add_layer(const std::string& name, const std::shared_ptr<FirstInput>& layer);
/// Throws std::out_of_range for an unknown name.
RegisteredLayer find_layer(const std::string& name);
/// With the shadow's.
std::vector<std::string> layer_names();

/// No built-in layer draws random numbers.
class BuiltIn : public Layer {
 public:
  explicit BuiltIn(Expectation expectation) : expectation_(expectation) {}
  [[nodiscard]] Expectation expectation() const final { return expectation_; }
  [[nodiscard]] bool draws() const final { return false; }

 private:
  Expectation expectation_;
};

/// An input's replacement, and how far that is from it.
struct Altered {
  at::Tensor tensor;  ///< undefined if the input was not eligible
  compare::Lazy<Measures> change;
  double least = 0;  ///< an input whose values are all smaller was not eligible either

  [[nodiscard]] bool was_too_small() const {
    const NonFinite& counts = change->distance.non_finite;
    return change->distance.largest < least && counts.shared_nan + counts.shared_infinite == 0;
  }
};

/// Replaces the first eligible input.
class FirstInput final : public BuiltIn {
 public:
  using Alter = Altered (*)(const at::Tensor&, compare::Readout*);

  explicit FirstInput(Alter function) : BuiltIn(Expectation::kNearby), function_(function) {}

  bool perturb(Rerun& rerun) const override { return alter(rerun, nullptr).has_value(); }

  /// With a `readout` it cannot wait to learn whether an input was too small, and goes on to no other.
  std::optional<Altered> alter(Rerun& rerun, compare::Readout* readout) const {
    for (at::Tensor& input : rerun.inputs) {
      if (input.numel() == 0) continue;
      Altered altered = function_(input, readout);
      if (!altered.tensor.defined() || (readout == nullptr && altered.was_too_small())) continue;
      input = std::move(altered.tensor);
      return altered;
    }
    return std::nullopt;
  }

 private:
  Alter function_;
};

}  // namespace freebench::perturb
