#include "handlers/record/describer.h"

#include "common/text.h"
#include "intercept/capture.h"
#include "intercept/tensors.h"
#include "intercept/traverse.h"

namespace freebench::record {
namespace {

using Use = Argument::Use;

Json typed(std::string_view type, Json value) {
  Json made = object(2);
  made["type"] = type;
  made["value"] = std::move(value);
  return made;
}

std::string name_of(at::ScalarType dtype) { return "torch." + std::string(c10::getDtypeNames(dtype).first); }

/// Such as "BFloat16" and "UInt8".
std::string mindspore_name_of(at::ScalarType dtype) {
  std::string name(c10::getDtypeNames(dtype).first);
  const std::size_t capitals = name.starts_with("bf") || name.starts_with("ui") ? 2 : 1;
  for (std::size_t i = 0; i < capitals; ++i) name[i] = static_cast<char>(std::toupper(name[i]));
  return name;
}

Json plain(const c10::IValue& value) {
  if (value.isBool()) return typed("bool", value.toBool());
  if (value.isInt()) return typed("int", value.toInt());
  if (value.isDouble()) return typed("float", number(value.toDouble()));
  if (value.isString()) return typed("str", value.toStringRef());
  return value.isDevice() ? typed("torch.device", value.toDevice().str()) : Json();
}

/// Null unless `value` is a list, a tuple or a dict. `of_item(item, key)` describes what it holds.
Json container(const c10::IValue& value, const auto& of_item) {
  if (value.isGenericDict()) {
    Json members = object(value.toGenericDict().size());
    for (const auto& entry : value.toGenericDict()) {
      const std::string key = entry.key().isString() ? entry.key().toStringRef() : c10::str(entry.key());
      members[key] = of_item(entry.value(), key);
    }
    return members;
  }
  if (!value.isList() && !value.isTuple()) return nullptr;
  Json items = Json::array();
  for (const c10::IValue& item :
       value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef())
    items.push_back(of_item(item, std::to_string(items.size())));
  return items;
}

}  // namespace

Json Describer::tensor(const at::Tensor& tensor, const std::string& name, bool with_values) {
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return plain(tensor.item());
  const std::optional<Skip> skip = intercept::skip_reason(tensor);
  Json made = object();
  made["type"] = files_.is_mindspore ? "mindspore.Tensor" : "torch.Tensor";
  made["dtype"] =
      files_.is_mindspore ? mindspore_name_of(tensor.scalar_type()) : name_of(tensor.scalar_type());
  Json& shape = made["shape"] = Json::array();
  for (const c10::SymInt& size : tensor.is_nested() ? c10::SymIntArrayRef() : tensor.sym_sizes())
    shape.push_back(size.maybe_as_int().value_or(-1));
  with_values = with_values && options_.record != "shapes" &&
                (!skip || skip == Skip::kFloat8 || skip == Skip::kComplex) && tensor.numel() > 0 &&
                !intercept::is_capturing(tensor.device());
  if (with_values) {
    const bool may_wait = !files_.keeps_only_overflows();
    if (may_wait) queue_.note(tensor.device());
    add_statistics(made, compare::summary(tensor.is_complex() ? tensor.abs() : tensor,
                                          may_wait ? queue_.readout() : nullptr));
  }
  made["requires_grad"] = tensor.requires_grad();
  if (with_values && options_.record == "checksums") made["md5"] = hex_of(compare::crc_of(tensor));
  if (!skip && !tensor.is_contiguous()) made["stride"] = tensor.strides().vec();
  const auto is_listed = [&](const std::string& part) { return name.find(part) != std::string::npos; };
  if (with_values && (options_.record == "tensors" || std::ranges::any_of(options_.tensor_list, is_listed))) {
    if (const std::string file = files_.add_tensor(tensor, name, step_()); !file.empty())
      made["data_name"] = file;
  }
  return made;
}

Json Describer::value(const c10::IValue& value, const std::string& name, bool with_values, int depth) {
  if (depth > intercept::kDeepestNesting)
    throw std::length_error("a value is nested too deep to be recorded");
  if (value.isTensor() && value.toTensor().defined()) return tensor(value.toTensor(), name, with_values);
  Json nested = container(value, [&](const c10::IValue& item, const std::string& key) {
    return this->value(item, name + '.' + key, with_values, depth + 1);
  });
  return nested.is_null() ? plain(value) : std::move(nested);
}

Json Describer::list(const c10::IValue& values, const std::string& name, bool with_values) {
  if (values.isList() || values.isTuple()) return value(values, name, with_values);
  Json items;
  items.push_back(value(values, name + ".0", with_values));
  return items;
}

void Describer::add_inputs(Json& entry, const intercept::Call& call, const std::string& name,
                           bool writes_uninitialised) {
  const Operator& op = call.op();
  Json positional = Json::array();
  Json keywords = object(0);
  for (std::size_t i = 0; i < op.arguments.size() && wants_inputs(); ++i) {
    const Argument& argument = op.arguments[i];
    const c10::IValue& given = call.values()[i];
    if (argument.is_keyword && given.isNone()) continue;
    // What is only overwritten, or lends only its shape, may be uninitialised, and would differ between equal
    // runs.
    const bool is_read = op.skip != Skip::kFactory && ((argument.use == Use::kRead && !op.may_alias) ||
                                                       !(writes_uninitialised || op.overwrites(i)));
    Json& slot = argument.is_keyword ? keywords[argument.name] : positional.emplace_back();
    const std::string file =
        name + (argument.is_keyword ? ".kwargs." + argument.name : ".input." + std::to_string(i));
    slot = (argument.is_dtype && given.isInt() ? typed("torch.dtype", name_of(given.toScalarType()))
                                               : value(given, file, is_read));
  }
  entry["input_args"] = std::move(positional);
  entry["input_kwargs"] = std::move(keywords);
  if (call.opaque() == nullptr)
    entry["operator"] = *op.name + '.' + (op.overload.empty() ? "default" : op.overload);
}

Json in_shape_of(const c10::IValue& value, std::span<const Json>& parts) {
  if (value.isTensor() && value.toTensor().defined()) return std::exchange(parts, parts.subspan(1)).front();
  return container(
      value, [&](const c10::IValue& item, const std::string& /*key*/) { return in_shape_of(item, parts); });
}

}  // namespace freebench::record
