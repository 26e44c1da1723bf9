#include "compare/device/staging.h"

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>

#include "compare/device/traits.h"

namespace freebench::compare {

std::int64_t Reduction::capacity(std::int64_t bytes) const {
  constexpr std::int64_t kLeastBytes = 16 << 20;
  constexpr std::int64_t kExactInFloat32 = 1 << 24;
  const std::int64_t elements =
      std::min(std::max({bytes, kLeastBytes, job_bytes / 2}), scratch_bytes) / bytes_per_element;
  return std::clamp(elements, block, kExactInFloat32) / block * block;
}

bool Staging::Kind::operator==(const Kind& other) const {
  const auto tied = [](const Kind& each) {
    return std::tie(each.reduction, each.stream, each.dtype, each.wanted.tiny, each.wanted.ratio_floor,
                    each.wanted.scaled_error);
  };
  return tied(*this) == tied(other);
}

bool Staging::has_room_for(std::int64_t elements) const {
  return !buffer_.defined() || (std::ssize(rows_) * kind.reduction->block) + elements <= buffer_.size(1);
}

void Staging::add(std::span<const at::Tensor> sides, std::int64_t row_length, std::int64_t capacity,
                  std::shared_ptr<Numbers> into) {
  const std::int64_t block = kind.reduction->block;
  const std::int64_t count = sides[0].numel();
  const std::int64_t blocks = (count + block - 1) / block;
  if (!buffer_.defined())
    buffer_ = at::zeros({std::ssize(sides), std::max(capacity, blocks * block)},
                        at::TensorOptions(kind.dtype).device(kind.stream.device()));
  for (std::int64_t i = 0; i < std::ssize(sides); ++i)
    copies_.add(buffer_.select(0, i).narrow(0, std::ssize(rows_) * block, count).view(sides[i].sizes()),
                sides[i]);
  const std::int64_t first_row = rows_.empty() ? 0 : rows_.back() + 1;
  for (std::int64_t i = 0; i < blocks; ++i) rows_.push_back(first_row + (i * block / row_length));
  ++into->missing_parts;
  delivery_.parts.emplace_back(std::move(into), rows_.back() + 1 - first_row);
}

void Staging::copy() {
  if (copies_.empty()) return;
  const c10::StreamGuard on_its_stream(kind.stream);
  copies_.make();
}

Delivery Staging::reduce() {
  Delivery made = std::exchange(delivery_, {});
  const at::Tensor buffer = std::exchange(buffer_, {});
  std::vector<std::int64_t> rows = std::exchange(rows_, {});
  if (rows.empty()) return made;
  copy();
  const c10::StreamGuard on_its_stream(kind.stream);
  const std::int64_t block = kind.reduction->block;
  const at::Tensor values = buffer.view({buffer.size(0), -1, block}).narrow(1, 0, std::ssize(rows));
  made.numbers = kind.reduction->reduce({values, std::move(rows), kind.wanted});
  for (auto& [numbers, count] : made.parts) count *= made.numbers.size(1);
  return made;
}

at::Tensor upload(std::span<const std::int64_t> values, c10::Device device) {
  return at::tensor(at::IntArrayRef(values.data(), values.size()), at::kLong)
      .to(device, at::kLong, /*non_blocking=*/true);
}

}  // namespace freebench::compare
