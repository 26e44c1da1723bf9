#include "handlers/call_snapshot.h"

#include <nlohmann/json.hpp>

#include "common/text.h"
#include "intercept/tensors.h"
#include "intercept/traverse.h"

namespace freebench {
namespace {

using Json = nlohmann::ordered_json;

struct Unwritable {};

std::string text_of(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

std::string name_of(at::ScalarType dtype) { return std::string(c10::getDtypeNames(dtype).first); }

/// What lies between a view's own values is not the call's, and becomes zeros.
at::Tensor own_stretch(const at::Tensor& tensor) {
  at::Tensor whole = tensor.as_strided({intercept::extent_of(tensor)}, {1});
  if (tensor.is_non_overlapping_and_dense()) return whole;
  const at::Tensor host = whole.cpu().resolve_neg().view(at::kByte);
  const at::Tensor own = host.new_zeros(host.sizes());
  std::vector<std::int64_t> sizes{tensor.element_size()};
  std::vector<std::int64_t> strides{1};
  for (std::int64_t i = 0; i < tensor.dim(); ++i) {
    sizes.push_back(tensor.stride(i) == 0 ? 1 : tensor.size(i));
    strides.push_back(tensor.stride(i) * tensor.element_size());
  }
  if (tensor.numel() > 0) own.as_strided(sizes, strides).copy_(host.as_strided(sizes, strides));
  return own;
}

/// Every tensor is stored as the bytes of the stretch of storage that it spans, so any strides survive.
class Packer {
 public:
  Json bytes(const at::Tensor& flat) {
    std::string key = std::to_string(data.count());
    data.add(key, flat.resolve_neg().contiguous().view(at::kByte));
    return key;
  }

  Json tensor(const at::Tensor& tensor, bool requires_grad) {
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return plain(tensor.item());
    return {{"tensor", bytes(own_stretch(tensor))}, {"dtype", name_of(tensor.scalar_type())},
            {"shape", tensor.sizes().vec()},        {"strides", tensor.strides().vec()},
            {"device", tensor.device().str()},      {"requires_grad", requires_grad}};
  }

  Json value(const c10::IValue& value, std::span<const intercept::Operand>& operands) {
    if (value.isTensor() && value.toTensor().defined()) {
      if (!value.toTensor().is_same(intercept::placeholder())) return tensor(value.toTensor(), false);
      const intercept::Operand& operand = operands.front();
      operands = operands.subspan(1);
      return tensor(operand.tensor, operand.required_grad);
    }
    if (!value.isList()) return plain(value);
    Json items = Json::array();
    for (const c10::IValue& item : value.toListRef()) items.push_back(this->value(item, operands));
    return items;
  }

  SafetensorsWriter data;

 private:
  static Json plain(const c10::IValue& value) {
    if (value.isNone() || value.isTensor()) return nullptr;
    if (value.isBool()) return value.toBool();
    if (value.isInt()) return value.toInt();
    if (value.isDouble()) return {{"float", python_float(value.toDouble())}};
    if (value.isString()) return value.toStringRef();
    if (value.isDevice()) return {{"device", value.toDevice().str()}};
    throw Unwritable();
  }
};

}  // namespace

std::shared_ptr<const CallSnapshot> CallSnapshot::of(const intercept::Replay& replay,
                                                     std::span<const at::Tensor> cotangents,
                                                     std::int64_t most_bytes) {
  const auto size_of = [](const at::Tensor& each) {
    return each.defined() ? intercept::extent_of(each) * each.element_size() : 0;
  };
  for (const intercept::Operand& operand : replay.operands()) most_bytes -= size_of(operand.tensor);
  for (const at::Tensor& cotangent : cotangents) most_bytes -= size_of(cotangent);
  if (most_bytes < 0) return nullptr;

  Packer packer;
  Json call{{"op", *replay.op().name}, {"overload", replay.op().overload}, {"device", replay.device().str()}};
  try {
    std::span<const intercept::Operand> operands = replay.operands();
    for (std::size_t i = 0; i < replay.arguments().size(); ++i) {
      const c10::IValue& value = replay.arguments()[i];
      const bool is_dtype = replay.op().arguments[i].is_dtype && value.isInt();
      call["arguments"].push_back(is_dtype ? Json{{"dtype", name_of(value.toScalarType())}}
                                           : packer.value(value, operands));
    }
  } catch (const Unwritable&) {
    return nullptr;
  }
  call["cotangents"] = call["generators"] = Json::array();
  for (const at::Tensor& each : cotangents)
    call["cotangents"].push_back(each.defined() ? packer.tensor(each, false) : Json());
  for (const auto& [generator, state] : replay.generators().states()) {
    call["generators"].push_back({{"device", generator.device().str()}, {"state", packer.bytes(state)}});
  }
  call["autocast"] = nullptr;
  if (const std::optional<at::ScalarType> lowered = replay.autocast()) call["autocast"] = name_of(*lowered);

  auto snapshot = std::make_shared<CallSnapshot>();
  snapshot->call_ = text_of(call);
  snapshot->data_ = std::move(packer.data);
  return snapshot;
}

std::string CallSnapshot::file(const Label& label, const Verdict& verdict,
                               const std::map<std::string, std::string>& settings) const {
  const Json finding{{"api", label.api()},
                     {"kind", name_of(verdict.kind)},
                     {"file", label.place->file},
                     {"line", label.place->line},
                     {"evidence", verdict.evidence}};
  return data_.file({{"freebench_reproducer", "1"},
                     {"call", call_},
                     {"finding", text_of(finding)},
                     {"settings", text_of(settings)}});
}

}  // namespace freebench
