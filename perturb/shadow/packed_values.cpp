#include "perturb/shadow/packed_values.h"

#include <ranges>

#include "compare/checksums.h"

namespace freebench::perturb {
namespace {

bool is_rounding_of(const at::Tensor& rounded, const at::Tensor& values, const Precision& format) {
  const at::Tensor expected = values.clone();
  compare::round_to(expected, format);
  return expected.equal(rounded.to(at::kFloat));
}

}  // namespace

void PackedValues::add(TwinRef twin, const at::Tensor& bits, const CheckedCall& checked,
                       std::int64_t most_bytes) {
  if (!entries_.empty() && entries_.back().twin == twin) return;
  const auto size_of = [](const Entry& each) {
    return static_cast<std::int64_t>(each.real.nbytes()) + each.twin->values.nbytes();
  };
  at::Tensor real = compare::flat_view(bits.storage(), twin->real_dtype)
                        .to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  bytes_ +=
      size_of(entries_.emplace_back(Entry{std::move(twin), std::move(real), checked.label, checked.op}));
  for (; bytes_ > most_bytes; entries_.pop_front()) {
    bytes_ -= size_of(entries_.front());
    has_dropped_ = has_dropped_ || !entries_.front().was_found;
  }
}

std::optional<PackedValues::Match> PackedValues::find(const at::Tensor& tensor) {
  constexpr std::int64_t kFirstLook = 64;
  const at::Tensor flat = compare::flat_view(tensor.storage(), tensor.scalar_type());
  for (Entry& entry : entries_ | std::views::reverse) {
    if (entry.real.numel() != flat.numel() || entry.real.device() != flat.device()) continue;
    for (const Precision* format : {&kE2M1, &kE2M3, &kE3M2}) {
      if (!is_rounding_of(flat.slice(0, 0, kFirstLook), entry.real.slice(0, 0, kFirstLook), *format) ||
          !is_rounding_of(flat, entry.real, *format))
        continue;
      entry.was_found = true;
      return Match{
          entry.twin,
          entry.label,
          entry.op,
          {.tensors = {.before = entry.real, .after = flat, .low = -format->largest, .high = format->largest},
           .format = format}};
    }
  }
  return std::nullopt;
}

bool PackedValues::has_lost_some() {
  return std::exchange(has_dropped_, false) || !std::ranges::all_of(entries_, &Entry::was_found);
}

}  // namespace freebench::perturb
