#include "shadow/twins.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <unistd.h>

#include <algorithm>

#include "compare/checksums.h"
#include "intercept/tensors.h"

namespace freebench::shadow {
namespace {

using compare::kChecksumBytes;
using intercept::storage_of;

std::int64_t elements_of_storage(const at::Tensor& tensor) {
  return tensor.storage().nbytes() / tensor.itemsize();
}

bool fills_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.numel() == elements_of_storage(tensor);
}

/// The checksum blocks that the tensor touches.
std::pair<std::int64_t, std::int64_t> blocks_of(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return {0, 0};
  const std::int64_t begin = tensor.storage_offset() * tensor.element_size();
  const std::int64_t end = begin + (intercept::extent_of(tensor) * tensor.element_size());
  return {begin / kChecksumBytes, (end + kChecksumBytes - 1) / kChecksumBytes};
}

/// With the bookkeeping, so that many tiny twins count too.
std::int64_t bytes_of(const Twin& twin) { return static_cast<std::int64_t>(twin.values.nbytes() + 1024); }

std::int64_t free_bytes(at::Device device) {
  if (!device.is_cpu()) {
    if (auto* allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device.type()))) {
      try {
        return static_cast<std::int64_t>(allocator->getMemoryInfo(device.index()).first);
      } catch (const c10::NotImplementedError&) {  // NOLINT(bugprone-empty-catch): then go by the host's
      }
    }
  }
  // Free pages leave out the file cache, which the system gives up on demand.
  return std::max(sysconf(_SC_AVPHYS_PAGES), sysconf(_SC_PHYS_PAGES) * 3 / 4) * sysconf(_SC_PAGESIZE);
}

}  // namespace

Twin* Twins::peek(const at::Tensor& tensor) {
  // A twin's weak pointer keeps the storage's address from being reused, so an address finds no stranger.
  const auto found = twins_.find(storage_of(tensor));
  return found == twins_.end() ? nullptr : found->second.get();
}

TwinRef Twins::find(const at::Tensor& tensor) {
  const auto found = twins_.find(storage_of(tensor));
  if (found == twins_.end() || found->second->real_dtype != tensor.scalar_type() || tensor.is_neg())
    return nullptr;
  TwinRef twin = found->second;
  if (twin->values.numel() != elements_of_storage(tensor)) {
    drop(tensor);
    return nullptr;
  }
  twin->last_use = ++clock_;

  const auto [first, last] = blocks_of(tensor);
  c10::SmallVector<std::uint64_t, 64> now(last - first);
  compare::checksums(tensor, first, last, now.data());
  const auto is_stale = [&, first = first](std::int64_t block) {
    return now[block - first] != twin->checksums[block];
  };
  const std::int64_t per_block = kChecksumBytes / tensor.element_size();
  for (std::int64_t block = first; block < last; ++block) {
    const std::int64_t begin = block;
    for (; block < last && is_stale(block); ++block) twin->checksums[block] = now[block - first];
    if (block == begin) continue;
    if (block - begin == std::ssize(twin->checksums)) {
      drop(tensor);
      return nullptr;
    }
    const auto part = [&](const at::Tensor& flat) {
      return flat.slice(0, begin * per_block, block * per_block);
    };
    part(twin->values).copy_(part(compare::flat_view(tensor.storage(), twin->real_dtype)));
    twin->trace.update = nullptr;
  }
  return twin;
}

TwinRef Twins::insert(const at::Tensor& tensor, at::Tensor values) {
  drop(tensor);
  const auto blocks =
      static_cast<std::int64_t>((tensor.storage().nbytes() + kChecksumBytes - 1) / kChecksumBytes);
  auto twin = std::make_shared<Twin>(Twin{.real = tensor.storage().getWeakStorageImpl(),
                                          .real_dtype = tensor.scalar_type(),
                                          .values = std::move(values),
                                          .checksums = std::vector<std::uint64_t>(blocks),
                                          .last_use = ++clock_});
  bytes_ += bytes_of(*twin);
  return twins_[storage_of(tensor)] = twin;
}

TwinRef Twins::create(const at::Tensor& tensor, at::ScalarType dtype) {
  const at::Tensor flat = tensor.as_strided({elements_of_storage(tensor)}, {1}, 0);
  TwinRef twin = insert(tensor, flat.to(dtype, /*non_blocking=*/false, /*copy=*/true));
  seal(*twin, flat);
  return twin;
}

TwinRef Twins::put(const at::Tensor& tensor, const at::Tensor& values, at::ScalarType dtype, bool may_adopt) {
  if (may_adopt && fills_storage(tensor) && fills_storage(values) && values.scalar_type() == dtype &&
      values.strides() == tensor.strides() && values.device() == tensor.device()) {
    return insert(tensor, values.as_strided({values.numel()}, {1}, 0));
  }
  const auto found = twins_.find(storage_of(tensor));
  const bool fits = found != twins_.end() && found->second->real_dtype == tensor.scalar_type() &&
                    found->second->values.numel() == elements_of_storage(tensor);
  TwinRef twin = fits ? found->second : create(tensor, dtype);
  intercept::overwrite(twin->view_for(tensor), values);
  return twin;
}

void Twins::seal(Twin& twin, const at::Tensor& tensor) {
  const auto [first, last] = blocks_of(tensor);
  compare::checksums(tensor, first, last, twin.checksums.data() + first);
}

void Twins::drop(const at::Tensor& tensor) {
  const auto found = twins_.find(storage_of(tensor));
  if (found == twins_.end()) return;
  bytes_ -= bytes_of(*found->second);
  twins_.erase(found);
}

void Twins::drop_if(c10::function_ref<bool(const Twin&)> unwanted) {
  std::erase_if(twins_, [&](const auto& entry) {
    const bool goes = entry.second->real.expired() || unwanted(*entry.second);
    if (goes) bytes_ -= bytes_of(*entry.second);
    return goes;
  });
  // A storage does not announce its death. Looking after every 3% of growth keeps both the dead and the cost
  // small.
  next_sweep_ = bytes_ + (bytes_ / 32) + (64 << 10);
}

void Twins::for_each(c10::function_ref<void(Twin&)> visit) {
  for (const auto& [storage, twin] : twins_) {
    if (!twin->real.expired()) visit(*twin);
  }
}

std::int64_t Twins::make_room(std::int64_t bytes, at::Device device) {
  if (limit_ == 0 || (is_automatic_ && !device.is_cpu() && !std::exchange(knows_device_, true))) {
    limit_ = free_bytes(device) / 4;
  }
  if (bytes > limit_) throw Skipped{Skip::kMemoryLimit};
  if (bytes_ + bytes > std::min(next_sweep_, limit_)) drop_if([](const Twin& /*twin*/) { return false; });
  if (bytes_ + bytes <= limit_) return 0;

  std::vector<std::pair<std::uint64_t, std::int64_t>> by_age;
  for_each([&](const Twin& twin) { by_age.emplace_back(twin.last_use, bytes_of(twin)); });
  std::ranges::sort(by_age);
  std::int64_t excess =
      bytes_ + bytes - (limit_ * 7 / 8);  // some more, so that the next call need not sort again
  std::int64_t dropped = 0;
  for (; dropped < std::ssize(by_age) && excess > 0; ++dropped) excess -= by_age[dropped].second;
  drop_if([&](const Twin& twin) { return dropped > 0 && twin.last_use <= by_age[dropped - 1].first; });
  return dropped;
}

}  // namespace freebench::shadow
