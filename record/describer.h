// Values as msprobe's dumps spell them.
#pragma once

#include <ATen/core/ivalue.h>

#include "intercept/hook.h"
#include "record/files.h"

namespace freebench::record {

/// Use it within an Aside. Each `name` is what a tensor's file is called, if it gets one.
class Describer {
 public:
  Describer(const Options& options, Files& files, Agenda& agenda, std::function<std::int64_t()> step)
      : options_(options), files_(files), agenda_(agenda), step_(std::move(step)) {}

  [[nodiscard]] bool wants_inputs() const { return options_.sides != "output"; }
  [[nodiscard]] bool wants_outputs() const { return options_.sides != "input"; }

  /// Without `with_values`, only the dtypes and shapes of tensors. Throws std::length_error if nested too
  /// deep.
  Draft value(const c10::IValue& value, const std::string& name, bool with_values = true, int depth = 0);
  /// The items of a list, or one value as the only item.
  Draft list(const c10::IValue& values, const std::string& name, bool with_values = true);

  /// The fields input_args and input_kwargs, before the real call. With `writes_blank`, what it writes has no
  /// values.
  Draft inputs(const intercept::Call& call, const std::string& name, bool writes_blank);

 private:
  Draft tensor(const at::Tensor& tensor, const std::string& name, bool with_values);

  const Options& options_;
  Files& files_;
  Agenda& agenda_;
  std::function<std::int64_t()> step_;
};

/// The lists and dicts of `value`, with `parts[i]` for its i-th tensor and null for everything else.
Draft in_shape_of(const c10::IValue& value, std::span<const Draft>& parts);

}  // namespace freebench::record
