// Values as msprobe's dumps spell them.
#pragma once

#include <ATen/core/ivalue.h>

#include "handlers/record/files.h"
#include "intercept/hook.h"

namespace freebench::record {

/// Use it within an InternalOpsGuard. Each `name` is what a tensor's file is called, if it gets one.
class Describer {
 public:
  Describer(const Options& options, Files& files, compare::DeferredQueue& queue,
            std::function<std::int64_t()> step)
      : options_(options), files_(files), queue_(queue), step_(std::move(step)) {}

  [[nodiscard]] bool wants_inputs() const { return options_.sides != "output"; }
  [[nodiscard]] bool wants_outputs() const { return options_.sides != "input"; }

  /// Without `with_values`, only the dtypes and shapes of tensors. Throws std::length_error if nested too
  /// deep.
  Json value(const c10::IValue& value, const std::string& name, bool with_values = true, int depth = 0);
  /// The items of a list, or one value as the only item.
  Json list(const c10::IValue& values, const std::string& name, bool with_values = true);

  /// Adds input_args and input_kwargs, before the real call. With `writes_uninitialised`, what it writes has
  /// no values.
  void add_inputs(Json& entry, const intercept::Call& call, const std::string& name,
                  bool writes_uninitialised);

 private:
  Json tensor(const at::Tensor& tensor, const std::string& name, bool with_values);

  const Options& options_;
  Files& files_;
  compare::DeferredQueue& queue_;
  std::function<std::int64_t()> step_;
};

/// The lists and dicts of `value`, with `parts[i]` for its i-th tensor and null for everything else.
Json in_shape_of(const c10::IValue& value, std::span<const Json>& parts);

}  // namespace freebench::record
