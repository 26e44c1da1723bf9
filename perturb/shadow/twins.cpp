#include "perturb/shadow/twins.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

namespace freebench::perturb {
namespace {

using intercept::storage_of;

std::int64_t elements_of_storage(const at::Tensor& tensor) {
  return tensor.storage().nbytes() / tensor.itemsize();
}

bool fills_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.numel() == elements_of_storage(tensor);
}

at::Tensor whole_storage(const at::Tensor& tensor) {
  return intercept::plain_view(tensor, {elements_of_storage(tensor)}, {1}, 0);
}

/// With the bookkeeping, so that many tiny twins count too.
std::int64_t bytes_of(const Twin& twin) { return static_cast<std::int64_t>(twin.values.nbytes() + 1024); }

/// A storage does not announce its death. Looking after every 3% of growth keeps both the dead and the cost
/// small.
std::int64_t sweep_after(std::int64_t bytes) { return bytes + (bytes / 32) + (64 << 10); }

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
  const std::int64_t bytes =
      std::max(sysconf(_SC_AVPHYS_PAGES), sysconf(_SC_PHYS_PAGES) * 3 / 4) * sysconf(_SC_PAGESIZE);
  // A container that passes its own limit is killed outright.
  for (const char* file : {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (std::int64_t limit = 0; std::ifstream(file) >> limit) return std::min(bytes, limit / 4 * 3);
  }
  return bytes;
}

}  // namespace

Twin* Twins::peek(const at::Tensor& tensor) {
  // A twin's weak pointer keeps the storage's address from being reused, so an address finds no stranger.
  const auto found = twins_.find(storage_of(tensor));
  return found == twins_.end() || found->second->is_copy || found->second->is_parked ? nullptr
                                                                                     : found->second.get();
}

void Twins::drop_parked() {
  if (std::exchange(has_parked_, false)) drop_if([](const Twin& twin) { return twin.is_parked; });
}

void Twins::resume(const at::Tensor& tensor) {
  if (const auto found = twins_.find(storage_of(tensor)); found != twins_.end())
    found->second->is_parked = false;
}

TwinRef Twins::current(const Part& part, bool is_copy) {
  const at::Tensor& tensor = part.tensor;
  const auto found = twins_.find(storage_of(tensor));
  if (found == twins_.end()) return nullptr;
  TwinRef twin = found->second;
  if (twin->is_parked || twin->is_copy != is_copy || twin->real_dtype != tensor.scalar_type() ||
      tensor.is_neg())
    return nullptr;
  const bool fits = twin->values.numel() == elements_of_storage(tensor);
  if (fits && std::exchange(twin->is_spare, false)) {
    twin->checksum = {};
    part.is_small() ? twin->checksum.invalidate(tensor) : void(twin->values.copy_(whole_storage(tensor)));
  }
  const StorageChecksum::Change change =
      fits ? twin->checksum.refresh(part, twin->values, !queue_.defers()) : StorageChecksum::Change::kAll;
  if (change == StorageChecksum::Change::kAll) {
    drop(tensor);
    return nullptr;
  }
  if (change == StorageChecksum::Change::kSome) twin->was_refreshed = true;
  twin->last_use = ++clock_;
  return twin;
}

TwinRef Twins::find(const Part& part) { return current(part, /*is_copy=*/false); }

TwinRef Twins::insert(const at::Tensor& tensor, at::Tensor values) {
  TwinRef& twin = twins_[storage_of(tensor)];
  if (twin) bytes_ -= bytes_of(*twin);
  twin = std::make_shared<Twin>(Twin{.real = tensor.storage().getWeakStorageImpl(),
                                     .real_dtype = tensor.scalar_type(),
                                     .values = std::move(values),
                                     .last_use = ++clock_});
  bytes_ += bytes_of(*twin);
  return twin;
}

TwinRef Twins::create(const Part& part, at::ScalarType dtype) {
  const at::Tensor& tensor = part.tensor;
  if (part.is_small()) {
    TwinRef twin = insert(tensor, tensor.new_empty({elements_of_storage(tensor)}, dtype));
    twin->checksum.invalidate(tensor);
    twin->checksum.refresh(part, twin->values, /*may_wait=*/true);
    return twin;
  }
  const at::Tensor flat = whole_storage(tensor);
  TwinRef twin = current(flat, /*is_copy=*/true);
  if (!twin || twin->values.scalar_type() != dtype)
    twin = insert(tensor, flat.to(dtype, /*non_blocking=*/false, /*copy=*/true));
  twin->is_copy = false;
  if (!fills_storage(tensor) || part.rows != nullptr) twin->checksum.renew(flat);
  return twin;
}

at::Tensor Twins::wide_copy(const at::Tensor& tensor, at::ScalarType dtype, bool keep) {
  // On a device, converting again costs less than finding out that nothing has changed.
  if (tensor.scalar_type() == dtype || compare::kernels_for(tensor) == nullptr)
    return intercept::converted(tensor, dtype);
  TwinRef copy = current(tensor, /*is_copy=*/true);
  if (!copy && keep && fills_storage(tensor) && peek(tensor) == nullptr) {
    copy = create(tensor, dtype);
    copy->is_copy = true;
  }
  if (copy && copy->checksum.is_open()) copy->checksum.renew(whole_storage(tensor));
  return copy && copy->values.scalar_type() == dtype ? copy->view_for(tensor)
                                                     : intercept::converted(tensor, dtype);
}

TwinRef Twins::put(const at::Tensor& tensor, const at::Tensor& values, at::ScalarType dtype, bool may_adopt) {
  if (may_adopt && fills_storage(tensor) && fills_storage(values) && values.scalar_type() == dtype &&
      values.strides() == tensor.strides() && values.device() == tensor.device()) {
    return insert(tensor, whole_storage(values));
  }
  const Twin* known = peek(tensor);
  const bool fits = known != nullptr && known->real_dtype == tensor.scalar_type() &&
                    known->values.numel() == elements_of_storage(tensor);
  TwinRef twin = fits ? twins_.at(storage_of(tensor)) : create(tensor, dtype);
  if (fits && !fills_storage(tensor)) twin->checksum.refresh(tensor, twin->values, /*may_wait=*/false);
  intercept::overwrite(twin->view_for(tensor), values);
  return twin;
}

void Twins::erase(const c10::StorageImpl* storage) {
  const auto found = twins_.find(storage);
  if (found == twins_.end()) return;
  bytes_ -= bytes_of(*found->second);
  twins_.erase(found);
  next_sweep_ = std::min(next_sweep_, sweep_after(bytes_));
}

void Twins::drop_if(c10::function_ref<bool(const Twin&)> unwanted) {
  for (auto entry = twins_.begin(); entry != twins_.end();) {
    if (const Twin& twin = *entry->second; twin.real.expired() || unwanted(twin)) {
      bytes_ -= bytes_of(twin);
      entry = twins_.erase(entry);
    } else {
      ++entry;
    }
  }
  next_sweep_ = sweep_after(bytes_);
}

void Twins::start_afresh(bool keep_memory) {
  drop_if([&](const Twin& twin) {
    return !keep_memory || !twin.is_state || compare::kernels_for(twin.values) == nullptr;
  });
  for (auto& [storage, twin] : twins_) {
    twin = std::make_shared<Twin>(Twin{.real = twin->real,
                                       .real_dtype = twin->real_dtype,
                                       .values = twin->values,
                                       .is_copy = true,
                                       .is_spare = true});
  }
}

void Twins::for_each(c10::function_ref<void(const TwinRef&)> visit) {
  for (const auto& [storage, twin] : twins_) {
    if (!twin->real.expired() && !twin->is_copy && !twin->is_parked) visit(twin);
  }
}

std::int64_t Twins::give_way() {
  constexpr std::int64_t kLeast = 1 << 20;
  limit_ = std::min(limit_, std::max(bytes_ / 2, kLeast));
  std::int64_t dropped = 0;
  for_each([&](const TwinRef& /*twin*/) { ++dropped; });
  start_afresh(/*keep_memory=*/false);
  return dropped;
}

std::int64_t Twins::make_room(std::int64_t bytes, at::Device device) {
  if (limit_ == 0 || (is_automatic_ && !device.is_cpu() && !std::exchange(knows_device_, true))) {
    limit_ = free_bytes(device) / 4;
  }
  if (bytes > limit_) throw Skipped{Skip::kMemoryLimit};
  if (bytes_ + bytes > std::min(next_sweep_, limit_)) drop_if([](const Twin& /*twin*/) { return false; });
  if (bytes_ + bytes > limit_) drop_if([](const Twin& twin) { return twin.is_copy || twin.is_parked; });
  if (bytes_ + bytes <= limit_) return 0;

  std::vector<std::pair<std::uint64_t, std::int64_t>> by_age;
  for_each([&](const TwinRef& twin) { by_age.emplace_back(twin->last_use, bytes_of(*twin)); });
  std::ranges::sort(by_age);
  std::int64_t excess =
      bytes_ + bytes - (limit_ * 7 / 8);  // some more, so that the next call need not sort again
  std::int64_t dropped = 0;
  for (; dropped < std::ssize(by_age) && excess > 0; ++dropped) excess -= by_age[dropped].second;
  drop_if([&](const Twin& twin) { return dropped > 0 && twin.last_use <= by_age[dropped - 1].first; });
  return dropped;
}

}  // namespace freebench::perturb
