#include "record/describer.h"

#include "intercept/capture.h"
#include "intercept/tensors.h"
#include "intercept/traverse.h"
#include "record/blanks.h"
#include "report/csv.h"

namespace freebench::record {
namespace {

using Use = intercept::Argument::Use;

Draft typed(std::string_view type, const std::string& value) {
  Draft draft("{");
  draft.key("type") << record::quoted(type);
  return draft.key("value") << value << "}";
}

std::string name_of(at::ScalarType dtype) {
  return record::quoted("torch." + std::string(c10::getDtypeNames(dtype).first));
}

Draft plain(const c10::IValue& value) {
  if (value.isBool()) return typed("bool", value.toBool() ? "true" : "false");
  if (value.isInt()) return typed("int", std::to_string(value.toInt()));
  if (value.isDouble()) return typed("float", number(value.toDouble()));
  if (value.isString()) return typed("str", record::quoted(value.toStringRef()));
  if (value.isDevice()) return typed("torch.device", record::quoted(value.toDevice().str()));
  return Draft("null");
}

/// Nothing unless `value` is a list, a tuple or a dict. `of_item(item, key)` describes what it holds.
std::optional<Draft> container(const c10::IValue& value, const auto& of_item) {
  if (value.isGenericDict()) {
    Draft draft("{");
    for (const auto& entry : value.toGenericDict()) {
      const std::string key = entry.key().isString() ? entry.key().toStringRef() : c10::str(entry.key());
      draft.key(key) << of_item(entry.value(), key);
    }
    return draft << "}";
  }
  if (!value.isList() && !value.isTuple()) return std::nullopt;
  const c10::ArrayRef<c10::IValue> items =
      value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef();
  Draft draft("[");
  for (std::size_t i = 0; i < items.size(); ++i) draft.item() << of_item(items[i], std::to_string(i));
  return draft << "]";
}

}  // namespace

Draft Describer::tensor(const at::Tensor& tensor, const std::string& name, bool with_values) {
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return plain(tensor.item());
  const std::optional<Skip> obstacle = intercept::obstacle(tensor);
  Draft draft(R"({"type": "torch.Tensor", "dtype": )");
  draft << name_of(tensor.scalar_type()) << R"(, "shape": [)";
  if (!tensor.is_nested()) {
    for (const c10::SymInt& size : tensor.sym_sizes())
      draft.item() << std::to_string(size.maybe_as_int().value_or(-1));
  }
  draft << "]";
  with_values = with_values && (!obstacle || obstacle == Skip::kFloat8 || obstacle == Skip::kComplex) &&
                tensor.numel() > 0 && !intercept::is_capturing(tensor.device());
  if (with_values) {
    agenda_.note(tensor.device());
    draft << compare::summary(tensor.is_complex() ? tensor.abs() : tensor, agenda_.readout());
  }
  draft.key("requires_grad") << (tensor.requires_grad() ? "true" : "false");
  if (with_values && options_.record == "checksums")
    draft.key("md5") << record::quoted(hex_of(compare::crc_of(tensor)));
  if (with_values && options_.record == "tensors") {
    if (const std::string file = files_.add_tensor(tensor, name, step_()); !file.empty())
      draft.key("data_name") << record::quoted(file);
  }
  return draft << "}";
}

Draft Describer::value(const c10::IValue& value, const std::string& name, bool with_values, int depth) {
  if (depth > intercept::kDeepestNesting)
    throw std::length_error("a value is nested too deep to be recorded");
  if (value.isTensor() && value.toTensor().defined()) return tensor(value.toTensor(), name, with_values);
  std::optional<Draft> nested = container(value, [&](const c10::IValue& item, const std::string& key) {
    return this->value(item, name + '.' + key, with_values, depth + 1);
  });
  return nested ? std::move(*nested) : plain(value);
}

Draft Describer::list(const c10::IValue& values, const std::string& name, bool with_values) {
  if (values.isList() || values.isTuple()) return value(values, name, with_values);
  return Draft("[") << value(values, name + ".0", with_values) << "]";
}

Draft Describer::inputs(const intercept::Call& call, const std::string& name, bool writes_blank) {
  const intercept::Operator& op = call.op();
  Draft positional(R"("input_args": [)");
  Draft keywords(R"(], "input_kwargs": {)");
  for (std::size_t i = 0; i < op.arguments.size() && wants_inputs(); ++i) {
    const intercept::Argument& argument = op.arguments[i];
    const c10::IValue& given = call.values()[i];
    if (argument.is_keyword && given.isNone()) continue;
    // What is only overwritten, or lends only its shape, may be uninitialised, and would differ between equal
    // runs.
    const bool is_read = op.skip != Skip::kFactory && ((argument.use == Use::kRead && !op.may_alias) ||
                                                       !(writes_blank || overwrites(op, i)));
    Draft& draft = argument.is_keyword ? keywords.key(argument.name) : positional.item();
    const std::string file =
        name + (argument.is_keyword ? ".kwargs." + argument.name : ".input." + std::to_string(i));
    draft << (argument.is_dtype && given.isInt() ? typed("torch.dtype", name_of(given.toScalarType()))
                                                 : value(given, file, is_read));
  }
  return positional << keywords << "}";
}

Draft in_shape_of(const c10::IValue& value, std::span<const Draft>& parts) {
  if (value.isTensor() && value.toTensor().defined()) {
    const Draft& part = std::exchange(parts, parts.subspan(1)).front();
    if (!part.empty()) return part;
  }
  return container(value, [&](const c10::IValue& item,
                              const std::string& /*key*/) { return in_shape_of(item, parts); })
      .value_or(Draft("null"));
}

}  // namespace freebench::record
