// A reference says how to compute an operator that has no wide kernel.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <freebench/export.h>

#include <functional>
#include <span>
#include <string>
#include <vector>

namespace freebench {

struct ReferenceCall {
  const c10::FunctionSchema& schema;
  /// In the schema's order, with floating tensors and dtypes widened. Write only into those that the operator
  /// writes.
  std::span<const c10::IValue> arguments;
  /// The program's own results, for what the operator leaves open, such as padding. May be empty.
  std::span<const at::Tensor> results;

  /// None if the operator has no argument of this name.
  [[nodiscard]] c10::IValue operator[](std::string_view name) const {
    const std::optional<int> index = schema.argumentIndexWithName(name);
    return index ? arguments[*index] : c10::IValue();
  }
};

/// Returns the operator's results. One that is None, or missing at the end, is not compared. May run on any
/// thread.
using Reference = std::function<std::vector<c10::IValue>(const ReferenceCall&)>;

/// From now on, `reference` makes every wider run of an operator such as "mylib::fused_norm", in all its
/// overloads. Null takes that back. Throws std::invalid_argument for a name without a namespace.
FREEBENCH_API void register_reference(const std::string& op, Reference reference);

}  // namespace freebench
