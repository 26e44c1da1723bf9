#include "compare/readout.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include <map>
#include <ranges>

#include "compare/device/traits.h"

namespace freebench::compare {
namespace {

thread_local bool stages_together = false;

/// Gives a delivery its numbers, from bytes on the host. Returns how many bytes that took.
std::int64_t unpack(const Delivery& delivery, const at::Tensor& bytes, std::int64_t offset) {
  const auto size = static_cast<std::int64_t>(delivery.numbers.nbytes());
  const at::Tensor values =
      bytes.narrow(0, offset, size).clone().view(delivery.numbers.scalar_type()).to(at::kDouble);
  const auto* next = values.const_data_ptr<double>();
  for (const auto& [target, count] : delivery.parts) {
    target->values.insert(target->values.end(), next, next + count);
    --target->missing_parts;
    next += count;
  }
  return size;
}

}  // namespace

void Readout::add(const at::Tensor& numbers, const Target& target) {
  if (numbers.numel() == 0) return;
  const std::scoped_lock lock(mutex_);
  note_stream(numbers.device());
  ++target->missing_parts;
  waiting_.push_back({numbers, {{target, numbers.numel()}}});
}

void Readout::add_copy(const at::Tensor& numbers, const Target& target) {
  if (is_for_one_ || numbers.numel() == 0) return add(numbers, target);
  if (numbers.is_cpu()) return add(numbers.clone(), target);
  const std::scoped_lock lock(mutex_);
  note_stream(numbers.device());
  ++target->missing_parts;
  const bool is_flat = numbers.dim() != 2 || numbers.is_contiguous();
  uncopied_[current_stream(numbers.device())].push_back(
      {is_flat ? numbers.reshape({-1, 1}) : numbers, {{target, numbers.numel()}}});
  if (!stages_together) make_copies();
}

void Readout::make_copies() {
  const std::scoped_lock lock(mutex_);
  std::ranges::for_each(stagings_, &Staging::copy);
  for (const auto& [stream, deliveries] : std::exchange(uncopied_, {})) {
    std::map<std::pair<at::ScalarType, std::int64_t>, std::pair<std::vector<at::Tensor>, Delivery>> alike;
    for (const Delivery& each : deliveries) {
      auto& [tensors, joined] = alike[{each.numbers.scalar_type(), each.numbers.size(1)}];
      tensors.push_back(each.numbers);
      joined.parts.push_back(each.parts[0]);
    }
    const c10::StreamGuard on_its_stream(stream);
    for (const auto& [tensors, joined] : alike | std::views::values)
      waiting_.push_back({at::cat(tensors), joined.parts});
  }
}

at::Tensor Readout::zeros(c10::Device device, std::int64_t count, at::ScalarType dtype) {
  const std::int64_t size = count * static_cast<std::int64_t>(c10::elementSize(dtype));
  const std::int64_t aligned = (size + 7) / 8 * 8;
  const std::scoped_lock lock(mutex_);
  at::Tensor& left = zeros_[current_stream(device)];
  if (!left.defined() || left.numel() < aligned)
    left = at::zeros({std::max<std::int64_t>(aligned, is_for_one_ ? 0 : 1 << 18)},
                     at::TensorOptions(at::kByte).device(device));
  return std::exchange(left, left.slice(0, aligned)).narrow(0, 0, size).view(dtype);
}

void Readout::reduce(Staging& staging) {
  if (Delivery made = staging.reduce(); made.numbers.defined()) waiting_.push_back(std::move(made));
}

void Readout::stage(const Staging::Kind& kind, std::span<const at::Tensor> sides, std::int64_t row_length,
                    std::int64_t capacity, const Target& target) {
  const std::scoped_lock lock(mutex_);
  note_stream(kind.stream.device());
  const auto known = std::ranges::find(stagings_, kind, &Staging::kind);
  Staging& staging = known != stagings_.end() ? *known : stagings_.emplace_back(kind);
  if (!staging.has_room_for(sides[0].numel())) reduce(staging);
  staging.add(sides, row_length, is_for_one_ ? 0 : capacity, target);
  if (!stages_together) staging.copy();
}

void Readout::together(Readout* readout, c10::function_ref<void()> work) {
  if (readout == nullptr || std::exchange(stages_together, true)) return work();
  {
    const auto at_end = c10::make_scope_exit([] { stages_together = false; });
    work();
  }
  readout->make_copies();
}

void Readout::note_stream(c10::Device device) {
  if (device.is_cpu()) return;
  const c10::Stream stream = current_stream(device);
  const std::scoped_lock lock(mutex_);
  if (std::ranges::count(streams_, stream) == 0) streams_.push_back(stream);
}

void Readout::join_streams() {
  const std::scoped_lock lock(mutex_);
  for (const c10::Stream& other : streams_) {
    const c10::Stream current = current_stream(other.device());
    if (other == current) continue;
    c10::Event done(other.device_type());
    done.record(other);
    done.block(current);
  }
}

std::span<const double> Readout::checked(const Numbers& numbers) {
  if (numbers.missing_parts > 0)
    throw std::runtime_error("its measurement could not be read from the device");
  return numbers.values;
}

void Readout::release_memory() {
  const std::scoped_lock lock(mutex_);
  zeros_.clear();
  read();
}

void Readout::read() {
  const std::scoped_lock lock(mutex_);
  make_copies();
  for (Staging& staging : std::exchange(stagings_, {})) reduce(staging);
  join_streams();
  std::unordered_map<at::Device, std::vector<Delivery>> by_device;
  for (Delivery& delivery : std::exchange(waiting_, {}))
    by_device[delivery.numbers.device()].push_back(std::move(delivery));
  for (const auto& [device, deliveries] : by_device) {
    std::vector<at::Tensor> parts;
    for (const Delivery& each : deliveries) {
      const at::Tensor dense = each.numbers.resolve_neg().contiguous();
      parts.push_back(dense.as_strided({dense.numel()}, {1}).view(at::kByte));
    }
    const at::Tensor bytes = (parts.size() == 1 ? parts[0] : at::cat(parts)).cpu();
    std::int64_t offset = 0;
    for (const Delivery& each : deliveries) offset += unpack(each, bytes, offset);
  }
}

}  // namespace freebench::compare
