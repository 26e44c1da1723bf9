// The one walk over nested arguments and results: lists, tuples and dicts.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include <span>

#include "intercept/hook.h"

namespace freebench::intercept {

inline constexpr int kDeepestNesting = 400;

/// Visits every defined tensor in order, and returns `value` with each replaced by what `replace` returns for
/// it. Containers are rebuilt where something changed and never written into. Throws std::length_error for
/// containers nested deeper than kDeepestNesting.
c10::IValue map_tensors(const c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> replace);

/// A defined tensor that holds nothing, to keep another's place.
const at::Tensor& placeholder();

inline void for_each_tensor(const c10::IValue& value, c10::function_ref<void(const at::Tensor&)> visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isPtrType()) {
    map_tensors(value, [&](const at::Tensor& tensor) {
      visit(tensor);
      return tensor;
    });
  }
}

/// Calls `visit(argument, tensor)`, before the real call.
void for_each_operand(const Call& call, const auto& visit) {
  for (std::size_t i = 0; i < call.values().size(); ++i)
    for_each_tensor(call.values()[i], [&](const at::Tensor& each) { visit(call.op().arguments[i], each); });
}

inline std::vector<at::Tensor> tensors_in(std::span<const c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values)
    for_each_tensor(value, [&](const at::Tensor& each) { tensors.push_back(each); });
  return tensors;
}

}  // namespace freebench::intercept
