#include "compare/value_table.h"

#include <bit>
#include <cmath>

namespace freebench::compare {
namespace {

constexpr unsigned kDroppedBits = 20;
constexpr std::uint32_t kDtypeBits = 31;

std::uint64_t scrambled(std::uint64_t key) { return key * 0x9E3779B97F4A7C15; }

/// To nearest, so that the values of narrow dtypes lie in the middle.
std::uint64_t shortened(std::uint64_t bits, unsigned by) {
  return (bits + (std::uint64_t{1} << (by - 1))) >> by;
}

std::uint64_t cell_of(double value) { return shortened(std::bit_cast<std::uint64_t>(value), kDroppedBits); }

at::Tensor dense_on_host(const at::Tensor& tensor, at::ScalarType dtype) {
  if (tensor.is_cpu() && tensor.scalar_type() == dtype && tensor.is_contiguous() && !tensor.is_neg())
    return tensor;
  return tensor.cpu().to(dtype).resolve_neg().contiguous();
}

}  // namespace

bool ValueTable::is_sampled(std::uint64_t cell) const {
  return halvings_ == 0 || scrambled(shortened(cell, 16)) >> (64 - halvings_) == 0;
}

std::size_t ValueTable::slot_of(std::uint64_t cell) const {
  return scrambled(cell) >> (64 - std::countr_zero(entries_.size()));
}

bool ValueTable::contains(std::uint64_t cell) const {
  for (std::size_t i = slot_of(cell); entries_[i].cell != 0; i = (i + 1) & (entries_.size() - 1)) {
    if (entries_[i].cell == cell) return true;
  }
  return false;
}

/// Calls `visit(cell, bits)`, a batch after the slot has been asked of memory.
void ValueTable::for_each_sampled(const at::Tensor& twin, const at::Tensor& real, const auto& visit) const {
  const at::Tensor wide = dense_on_host(twin, at::kDouble);
  const at::Tensor own = dense_on_host(real, real.scalar_type());
  const std::span values(wide.const_data_ptr<double>(), wide.numel());
  const auto* const bytes = static_cast<const std::uint8_t*>(own.const_data_ptr());
  const std::size_t size = own.itemsize();
  const std::uint32_t dtype = static_cast<std::uint32_t>(own.scalar_type()) & kDtypeBits;
  std::array<std::size_t, 64> batch{};
  for (std::size_t next = 0; next < values.size();) {
    std::size_t count = 0;
    for (; next < values.size() && count < batch.size(); ++next) {
      const std::uint64_t cell = cell_of(values[next]);
      if (!is_sampled(cell) || !std::isnormal(values[next])) continue;
      __builtin_prefetch(&entries_[slot_of(cell)]);
      batch[count++] = next;
    }
    for (const std::size_t i : std::span(batch).first(count)) {
      std::uint32_t low = bytes[i * size];  // those that rounding changes
      for (std::size_t byte = 1; byte < std::min<std::size_t>(size, 4); ++byte)
        low |= static_cast<std::uint32_t>(bytes[(i * size) + byte]) << (8 * byte);
      visit(cell_of(values[i]), (low * (kDtypeBits + 1)) | dtype);
    }
  }
}

void ValueTable::insert(const Entry& entry) {
  std::size_t i = slot_of(entry.cell);
  for (; entries_[i].cell != 0; i = (i + 1) & (entries_.size() - 1)) {
    if (entries_[i].cell == entry.cell && entries_[i].bits == entry.bits) return;
  }
  entries_[i] = entry;
  ++used_;
}

void ValueTable::make_room() {
  if (entries_.size() == capacity_) halvings_ += 1;
  const std::vector<Entry> old =
      std::exchange(entries_, std::vector<Entry>(std::min(4 * entries_.size(), capacity_)));
  used_ = 0;
  for (const Entry& entry : old) {
    if (entry.cell != 0 && is_sampled(entry.cell)) insert(entry);
  }
}

void ValueTable::add(const at::Tensor& twin, const at::Tensor& real, std::uint32_t call) {
  for_each_sampled(twin, real, [&](std::uint64_t cell, std::uint32_t bits) {
    if (2 * used_ >= entries_.size()) make_room();
    insert({cell, bits, call});
  });
}

ValueTable::Found ValueTable::look_up(const at::Tensor& twin) const {
  constexpr double kMask = 1e30;
  constexpr double kCancelled = 1e-3;  // of the typical value; a sum that is smaller has lost so many digits
  const at::Tensor wide = dense_on_host(twin, at::kDouble);
  const std::span values(wide.const_data_ptr<double>(), wide.numel());
  double squares = 0;
  for (const double value : values) squares += std::abs(value) < kMask ? value * value : 0;
  const double least = kCancelled * std::sqrt(squares / static_cast<double>(values.size()));
  const at::Tensor present = wide.new_zeros(wide.sizes(), at::kBool);
  const at::Tensor absent = wide.new_zeros(wide.sizes(), at::kBool);
  const std::span is_present(present.data_ptr<bool>(), values.size());
  const std::span is_absent(absent.data_ptr<bool>(), values.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::uint64_t cell = cell_of(values[i]);
    if (!is_sampled(cell) || !std::isnormal(values[i])) continue;
    const bool is_below = std::bit_cast<std::uint64_t>(values[i]) < cell << kDroppedBits;
    is_present[i] = contains(cell) || contains(is_below ? cell - 1 : cell + 1);
    is_absent[i] = !is_present[i] && std::abs(values[i]) >= least;
  }
  return {present.to(twin.device()), absent.to(twin.device())};
}

ValueTable::Bits ValueTable::compare_bits(const at::Tensor& twin, const at::Tensor& real) const {
  Bits found;
  for_each_sampled(twin, real, [&](std::uint64_t cell, std::uint32_t bits) {
    ++found.sampled;
    const Entry* paired = nullptr;
    for (std::size_t i = slot_of(cell); entries_[i].cell != 0; i = (i + 1) & (entries_.size() - 1)) {
      const Entry& entry = entries_[i];
      if (entry.cell != cell || ((entry.bits ^ bits) & kDtypeBits) != 0) continue;
      if (entry.bits == bits) return void(++found.paired);
      if (paired == nullptr || entry.call < paired->call) paired = &entry;
    }
    if (paired == nullptr) return;
    ++found.paired;
    if (found.differing++ == 0) found.call = paired->call;
  });
  return found;
}

}  // namespace freebench::compare
