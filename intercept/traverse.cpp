#include "intercept/traverse.h"

#include <optional>
#include <stdexcept>

namespace freebench::intercept {
namespace {

using Replace = c10::function_ref<at::Tensor(const at::Tensor&)>;

std::optional<c10::IValue> changed(const c10::IValue& value, Replace replace, int depth);

std::optional<std::vector<c10::IValue>> changed_items(c10::ArrayRef<c10::IValue> items, Replace replace,
                                                      int depth) {
  if (depth >= kDeepestNesting) {
    throw std::length_error("arguments are nested more than " + std::to_string(kDeepestNesting) +
                            " deep; flatten them, or leave this operator out with `ops`");
  }
  std::optional<std::vector<c10::IValue>> result;
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (std::optional<c10::IValue> item = changed(items[i], replace, depth + 1)) {
      if (!result) result = items.vec();
      (*result)[i] = std::move(*item);
    }
  }
  return result;
}

/// Nothing if no tensor within `value` was replaced.
std::optional<c10::IValue> changed(const c10::IValue& value, Replace replace, int depth) {
  if (value.isTensor()) {
    if (!value.toTensor().defined()) return std::nullopt;
    at::Tensor replacement = replace(value.toTensor());
    if (!replacement.is_same(value.toTensor())) return c10::IValue(std::move(replacement));
  } else if (value.isList()) {
    if (auto items = changed_items(value.toListRef(), replace, depth)) {
      c10::impl::GenericList list(value.toList().elementType());
      for (c10::IValue& item : *items) list.push_back(std::move(item));
      return c10::IValue(list);
    }
  } else if (value.isTuple()) {
    if (auto items = changed_items(value.toTupleRef().elements().asArrayRef(), replace, depth)) {
      return c10::IValue(c10::ivalue::Tuple::create(std::move(*items)));
    }
  } else if (value.isGenericDict()) {
    const c10::impl::GenericDict dict = value.toGenericDict();
    std::vector<c10::IValue> values;
    for (const auto& entry : dict) values.push_back(entry.value());
    if (auto items = changed_items(values, replace, depth)) {
      const c10::impl::GenericDict copy = dict.copy();
      auto item = items->begin();
      for (const auto& entry : copy) entry.setValue(std::move(*item++));
      return c10::IValue(copy);
    }
  }
  return std::nullopt;
}

}  // namespace

const at::Tensor& placeholder() {
  static const auto* const tensor = new at::Tensor(at::detail::make_tensor<c10::TensorImpl>(
      c10::DispatchKeySet(c10::DispatchKey::CPU), caffe2::TypeMeta(), at::kCPU));
  return *tensor;
}

c10::IValue map_tensors(const c10::IValue& value, Replace replace) {
  if (value.isTensor() && value.toTensor().defined()) return replace(value.toTensor());
  return changed(value, replace, 0).value_or(value);
}

}  // namespace freebench::intercept
