#include "compare/readout.h"

#include <ATen/ops/cat.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <stdexcept>
#include <unordered_map>

#include "compare/chunks.h"

namespace freebench::compare {

std::shared_ptr<const Readout::Values> Readout::add(const at::Tensor& numbers) {
  const at::Tensor flat =
      numbers.to(widest_dtype(numbers.device()), /*non_blocking=*/false, /*copy=*/true).flatten();
  const std::scoped_lock lock(mutex_);
  return waiting_.emplace_back(flat, std::make_shared<Values>()).second;
}

std::span<const double> Readout::checked(const Values& values) {
  if (!values) throw std::runtime_error("its measurement could not be read from the device");
  return *values;
}

void Readout::read() {
  const std::scoped_lock lock(mutex_);
  std::unordered_map<at::Device, std::pair<std::vector<at::Tensor>, std::vector<std::shared_ptr<Values>>>>
      by_device;
  for (auto& [numbers, values] : std::exchange(waiting_, {})) {
    auto& [parts, targets] = by_device[numbers.device()];
    parts.push_back(std::move(numbers));
    targets.push_back(std::move(values));
  }
  for (const auto& [device, entry] : by_device) {
    const auto& [parts, targets] = entry;
    if (device.is_cuda() && parts.size() > 1)  // they may come from several streams
      c10::impl::VirtualGuardImpl(device.type()).synchronizeDevice(device.index());
    const at::Tensor all = at::cat(parts).cpu().to(at::kDouble);
    const auto* next = all.const_data_ptr<double>();
    for (std::size_t i = 0; i < parts.size(); next += parts[i++].numel())
      targets[i]->emplace(next, next + parts[i].numel());
  }
}

}  // namespace freebench::compare
