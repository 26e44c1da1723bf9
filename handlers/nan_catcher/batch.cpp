#include "handlers/nan_catcher/batch.h"

#include "handlers/safetensors.h"
#include "intercept/tensors.h"

namespace freebench {
namespace {

constexpr std::size_t kMostItems = 256;

std::int64_t version_of(const at::Tensor& tensor) { return tensor.is_inference() ? 0 : tensor._version(); }

}  // namespace

void Batch::add(std::string name, const at::Tensor& tensor) {
  if (intercept::skip_reason(tensor) || !SafetensorsWriter::can_hold(tensor.scalar_type())) return;
  const std::scoped_lock lock(mutex_);
  const auto is_same = [&](const Item& each) {
    return each.tensor.const_data_ptr() == tensor.const_data_ptr() && each.tensor.numel() == tensor.numel();
  };
  if (items_.size() >= kMostItems || std::ranges::any_of(items_, is_same)) return;
  while (std::ranges::count(items_, name, &Item::name) > 0) name += '\'';
  items_.push_back({std::move(name), tensor.tensor_data(), version_of(tensor)});
}

std::int64_t Batch::bytes() const {
  const std::scoped_lock lock(mutex_);
  std::size_t total = 0;
  for (const Item& each : items_) total += each.tensor.nbytes();
  for (const auto& [generator, state] : generators_.states()) total += state.nbytes();
  return static_cast<std::int64_t>(total);
}

std::string Batch::file(std::int64_t step) const {
  std::unique_lock lock(mutex_);
  std::vector<Item> items = items_;
  lock.unlock();
  for (const auto& [generator, state] : generators_.states())
    items.push_back({"generator." + generator.device().str(), state, version_of(state)});
  // The widest come first, so that each is aligned.
  std::ranges::sort(items, {}, [](const Item& each) {
    return std::pair(-each.tensor.element_size(), std::string_view(each.name));
  });

  SafetensorsWriter writer;
  std::string overwritten;
  for (const Item& each : items) {
    if (version_of(each.tensor) != each.version) {
      overwritten += (overwritten.empty() ? "" : ",") + each.name;
      continue;
    }
    writer.add(each.name, each.tensor);
  }
  return writer.file(
      {{"freebench_batch", "1"}, {"step", std::to_string(step)}, {"overwritten", overwritten}});
}

}  // namespace freebench
