#include "handlers/safetensors.h"

#include <nlohmann/json.hpp>

namespace freebench {
namespace {

const std::map<at::ScalarType, const char*> kStoredNames{
    {at::kBool, "BOOL"}, {at::kByte, "U8"},   {at::kChar, "I8"},       {at::kShort, "I16"},
    {at::kInt, "I32"},   {at::kLong, "I64"},  {at::kBFloat16, "BF16"}, {at::kHalf, "F16"},
    {at::kFloat, "F32"}, {at::kDouble, "F64"}};

}  // namespace

bool SafetensorsWriter::can_hold(at::ScalarType dtype) { return kStoredNames.contains(dtype); }

void SafetensorsWriter::add(std::string name, const at::Tensor& tensor) {
  const at::Tensor host = tensor.cpu().resolve_neg().contiguous();
  entries_.push_back(
      {std::move(name), host.scalar_type(), host.sizes().vec(), {bytes(), bytes() + host.nbytes()}});
  data_.append(static_cast<const char*>(host.const_data_ptr()), host.nbytes());
}

std::string SafetensorsWriter::file(const std::map<std::string, std::string>& metadata) const {
  nlohmann::ordered_json header;
  for (const auto& [name, dtype, shape, offsets] : entries_)
    header[name] = {{"dtype", kStoredNames.at(dtype)}, {"shape", shape}, {"data_offsets", offsets}};
  header["__metadata__"] = metadata;
  const std::string text = header.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  std::string length;
  for (int shift = 0; shift < 64; shift += 8) length += static_cast<char>(text.size() >> shift);
  return length + text + data_;
}

}  // namespace freebench
