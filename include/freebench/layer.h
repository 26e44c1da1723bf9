// A layer says how a call is altered before it runs a second time.
#pragma once

#include <ATen/core/Tensor.h>
#include <freebench/expectation.h>
#include <freebench/export.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace freebench {

/// The second run of one call.
struct Rerun {
  /// The floating tensors that the operator reads, in argument order. They are the program's own:
  /// replace an entry, never write into it.
  std::vector<at::Tensor> inputs;
  /// The coarsest floating dtype that the real call read or wrote. Under autocast no input need have it.
  at::ScalarType precision = at::kFloat;
  /// If set, every narrower floating tensor and dtype argument becomes this, and autocast is off.
  std::optional<at::ScalarType> widen_to;
  bool on_cpu = false;
};

class FREEBENCH_API Layer {
 public:
  virtual ~Layer() = default;

  /// Returns false if there is nothing to alter; the call then counts as skipped. May run on any thread.
  virtual bool perturb(Rerun& rerun) const = 0;

  [[nodiscard]] virtual Expectation expectation() const { return Expectation::kNearby; }

  /// Whether perturb draws from torch's generators. If so, it is given copies of them.
  [[nodiscard]] virtual bool draws() const { return true; }
};

/// Makes `name` a value of Options::perturb. A name of your own may be registered again; a built-in one may
/// not.
FREEBENCH_API void register_layer(const std::string& name, std::shared_ptr<const Layer> layer);

/// The same for a function. It gets a copy of each floating input in turn, which it may write into, and
/// returns the replacement, or an undefined tensor to leave that input alone.
FREEBENCH_API void register_layer(const std::string& name, std::function<at::Tensor(at::Tensor)> perturb);

}  // namespace freebench
