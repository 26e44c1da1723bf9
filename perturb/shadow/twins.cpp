#include "perturb/shadow/twins.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

#include "compare/device/traits.h"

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

at::Tensor Twins::widened(const at::Tensor& tensor, at::ScalarType dtype) {
  if (tensor.is_cpu()) return tensor.to(dtype, /*non_blocking=*/false, /*copy=*/true);
  at::Tensor wide = tensor.new_empty_strided(tensor.sizes(), tensor.strides(), dtype);
  copies_.add(wide, tensor);
  return wide;
}

void Twins::seal(Twin& twin, const Part& part) {
  if (part.tensor.is_cpu() || !are_substituted_) twin.checksum.renew(part, queue_.readout());
}

StorageChecksum::Change Twins::refresh(Twin& twin, const Part& part) {
  const at::Tensor& tensor = part.tensor;
  if (tensor.is_cpu()) return twin.checksum.refresh(part, twin.values, nullptr);
  if (are_substituted_ || may_wait || !queue_.defers()) fill();
  if (const c10::Stream stream = compare::current_stream(tensor.device()); stream != twin.stream)
    c10::impl::VirtualGuardImpl(stream.device_type())
        .recordDataPtrOnStream(twin.values.storage().data_ptr(), stream);
  if (are_substituted_) {  // a stale value must never be substituted, so the device mends it by itself
    const at::Tensor wide = twin.view_for(tensor);
    intercept::overwrite(wide, wide.where(wide.to(tensor.scalar_type()).eq(tensor), tensor));
    return StorageChecksum::Change::kNone;
  }
  if (queue_.defers() && !may_wait) {
    on_checksum(twin, twin.checksum.has_changed(tensor, *queue_.readout()));
    return StorageChecksum::Change::kNone;
  }
  const StorageChecksum::Change change = twin.checksum.refresh(part, twin.values, queue_.readout());
  on_checksum(twin, change != StorageChecksum::Change::kNone);
  return change;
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
  const bool had_gaps = twin->checksum.has_gaps();
  const bool was_whole = fits && !is_copy && !had_gaps && !twin->checksum.is_open();
  const StorageChecksum::Change change = fits ? refresh(*twin, part) : StorageChecksum::Change::kAll;
  if (was_whole && change != StorageChecksum::Change::kNone) ++hidden_writes;
  if (change == StorageChecksum::Change::kAll) {
    drop(tensor);
    return nullptr;
  }
  if (change == StorageChecksum::Change::kSome) {
    twin->was_refreshed = true;
    if (!had_gaps) ++twin->refreshes;
  }
  twin->last_use = ++clock_;
  return twin;
}

TwinRef Twins::find(const Part& part) { return current(part, /*is_copy=*/false); }

TwinRef Twins::insert(const at::Tensor& tensor, at::Tensor values) {
  TwinRef& twin = twins_[storage_of(tensor)];
  if (twin) bytes_ -= bytes_of(*twin);
  twin = std::make_shared<Twin>(
      Twin{.real = tensor.storage().getWeakStorageImpl(),
           .real_dtype = tensor.scalar_type(),
           .values = std::move(values),
           .stream = tensor.is_cpu() ? std::nullopt : std::optional(compare::current_stream(tensor.device())),
           .last_use = ++clock_});
  bytes_ += bytes_of(*twin);
  return twin;
}

TwinRef Twins::create(const Part& part, at::ScalarType dtype) {
  const at::Tensor& tensor = part.tensor;
  if (part.is_small()) {
    TwinRef twin = insert(tensor, tensor.new_empty({elements_of_storage(tensor)}, dtype));
    twin->checksum.invalidate(tensor);
    twin->checksum.refresh(part, twin->values, nullptr);
    return twin;
  }
  const at::Tensor flat = whole_storage(tensor);
  TwinRef twin = current(flat, /*is_copy=*/true);
  if (!twin || twin->values.scalar_type() != dtype) twin = insert(tensor, widened(flat, dtype));
  twin->is_copy = false;
  if (!fills_storage(tensor) || part.rows != nullptr) seal(*twin, flat);
  return twin;
}

at::Tensor Twins::wide_copy(const at::Tensor& tensor, at::ScalarType dtype, bool keep) {
  // On a device, converting again costs less than finding out that nothing has changed.
  if (tensor.scalar_type() != dtype && !tensor.is_cpu() && tensor.is_non_overlapping_and_dense())
    return widened(tensor, dtype);
  if (tensor.scalar_type() == dtype || !tensor.is_cpu() || tensor.is_neg())
    return intercept::converted(tensor, dtype);
  TwinRef copy = current(tensor, /*is_copy=*/true);
  if (!copy && keep && fills_storage(tensor) && peek(tensor) == nullptr) {
    copy = create(tensor, dtype);
    copy->is_copy = true;
  }
  if (copy && copy->checksum.is_open()) seal(*copy, whole_storage(tensor));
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
  TwinRef twin = fits                    ? twins_.at(storage_of(tensor))
                 : fills_storage(tensor) ? insert(tensor, tensor.new_empty({tensor.numel()}, dtype))
                                         : create(tensor, dtype);
  fill();
  if (fits && !fills_storage(tensor)) refresh(*twin, tensor);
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

void Twins::start_afresh(bool keep_memory, bool keep_quantized) {
  const auto is_quantized = [](const auto& entry) {
    return entry.second->is_quantized() && !entry.second->real.expired();
  };
  const bool keeps_some = keep_quantized && std::ranges::any_of(twins_, is_quantized);
  const auto stays = [&](const Twin& twin) {
    return keeps_some && !twin.is_parked &&
           (twin.is_quantized() || twin.lineage.role == Lineage::Role::kRange);
  };
  drop_if([&](const Twin& twin) {
    return !stays(twin) &&
           (!keep_memory || !twin.is_state || !twin.values.is_cpu() || twin.holds_levels_of_integers());
  });
  for (auto& [storage, twin] : twins_) {
    if (stays(*twin)) continue;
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
  start_afresh(/*keep_memory=*/false, /*keep_quantized=*/false);
  return dropped;
}

std::int64_t Twins::limit(at::Device device) {
  if (limit_ == 0 || (is_automatic_ && !device.is_cpu() && !std::exchange(knows_device_, true)))
    limit_ = compare::free_bytes(device) / 4;
  return limit_;
}

std::int64_t Twins::make_room(std::int64_t bytes, at::Device device) {
  if (bytes > limit(device)) throw Skipped{Skip::kMemoryLimit};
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
