#include "perturb/shadow/twins.h"

#include <algorithm>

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
std::int64_t bytes_of(const Twin& twin) { return twin.values.nbytes() + 1024; }

/// A storage does not announce its death. Looking after every 3% of growth keeps both the dead and the cost
/// small.
std::int64_t sweep_after(std::int64_t bytes) { return bytes + (bytes / 32) + (64 << 10); }

}  // namespace

Twin* Twins::peek(const at::Tensor& tensor) {
  // A twin's weak pointer keeps the storage's address from being reused, so an address finds no stranger.
  const auto found = twins_.find(storage_of(tensor));
  return found == twins_.end() || found->second->is_parked ? nullptr : found->second.get();
}

bool Twins::is_parked(const at::Tensor& tensor) const {
  const auto found = twins_.find(storage_of(tensor));
  return found != twins_.end() && found->second->is_parked;
}

void Twins::drop_parked() {
  if (std::exchange(has_parked_, false)) drop_if([](const Twin& twin) { return twin.is_parked; });
}

void Twins::resume(const at::Tensor& tensor) {
  if (const auto found = twins_.find(storage_of(tensor)); found != twins_.end())
    found->second->is_parked = false;
}

at::Tensor Twins::widened(const at::Tensor& tensor, at::ScalarType dtype, at::Device side) {
  if (side.is_cpu()) return intercept::moved(tensor, side).to(dtype, /*non_blocking=*/false, /*copy=*/true);
  at::Tensor wide = tensor.new_empty_strided(tensor.sizes(), tensor.strides(), dtype);
  copies_.add(wide, tensor);
  return wide;
}

void Twins::seal(Twin& twin, const Part& part) {
  if (part.tensor.is_cpu() || !are_substituted_) twin.checksum.renew(part, queue_.readout());
}

StorageChecksum::Change Twins::refresh(Twin& twin, const Part& part) {
  const at::Tensor& tensor = part.tensor;
  if (tensor.is_cpu()) return twin.catch_up(part);
  if (are_substituted_ || may_wait || !queue_.defers()) fill();
  if (are_substituted_) {  // a stale value must never be substituted, so the device mends it by itself
    const at::Tensor wide = twin.view_for(tensor);
    const at::Tensor real = intercept::moved(tensor, wide.device());
    intercept::overwrite(wide, wide.where(wide.to(real.scalar_type()).eq(real), real));
    return StorageChecksum::Change::kNone;
  }
  if (queue_.defers() && !may_wait) {
    on_checksum(twin, twin.checksum.has_changed(tensor, *queue_.readout()));
    return StorageChecksum::Change::kNone;
  }
  const StorageChecksum::Change change = twin.catch_up(part, queue_.readout());
  on_checksum(twin, change != StorageChecksum::Change::kNone);
  return change;
}

TwinRef Twins::find(const Part& part) {
  const at::Tensor& tensor = part.tensor;
  const auto found = twins_.find(storage_of(tensor));
  if (found == twins_.end()) return nullptr;
  TwinRef twin = found->second;
  if (twin->is_parked || twin->real_dtype != tensor.scalar_type() || tensor.is_neg()) return nullptr;
  const bool fits = twin->values.numel() == elements_of_storage(tensor);
  const bool had_gaps = twin->checksum.has_gaps();
  if (fits && !had_gaps && !twin->transfer.expired()) return twin;
  const bool was_whole = fits && !had_gaps && !twin->checksum.is_open();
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

TwinRef Twins::insert(const at::Tensor& tensor, at::Tensor values) {
  drop(tensor);
  auto twin = std::make_shared<Twin>(Twin{.real = tensor.storage().getWeakStorageImpl(),
                                          .real_dtype = tensor.scalar_type(),
                                          .values = Held(std::move(values), tensor),
                                          .last_use = ++clock_});
  bytes_ += bytes_of(*twin);
  return twins_[storage_of(tensor)] = std::move(twin);
}

TwinRef Twins::create(const Part& part, at::ScalarType dtype, at::Device side) {
  const at::Tensor& tensor = part.tensor;
  if (part.is_small()) {
    TwinRef twin = insert(tensor, tensor.new_empty({elements_of_storage(tensor)}, dtype));
    twin->values.keep_whole();
    twin->checksum.invalidate(tensor);
    twin->catch_up(part);
    return twin;
  }
  const at::Tensor flat = whole_storage(tensor);
  TwinRef twin = insert(tensor, widened(flat, dtype, side));
  if (!fills_storage(tensor) || part.rows != nullptr) seal(*twin, flat);
  return twin;
}

at::Tensor Twins::wide_copy(const at::Tensor& tensor, at::ScalarType dtype, at::Device side) {
  if (tensor.scalar_type() != dtype && !side.is_cpu() && tensor.is_non_overlapping_and_dense())
    return widened(tensor, dtype, side);
  return intercept::converted(intercept::moved(tensor, side), dtype);
}

TwinRef Twins::put(const at::Tensor& tensor, const at::Tensor& values, at::ScalarType dtype, bool may_adopt) {
  const at::Device side = values.is_cpu() ? values.device() : tensor.device();
  if (may_adopt && fills_storage(tensor) && fills_storage(values) && values.scalar_type() == dtype &&
      values.strides() == tensor.strides() && values.device() == side) {
    return insert(tensor, whole_storage(values));
  }
  const Twin* known = peek(tensor);
  const bool fits = known != nullptr && known->real_dtype == tensor.scalar_type() &&
                    known->values.numel() == elements_of_storage(tensor);
  TwinRef twin =
      fits ? twins_.at(storage_of(tensor))
      : fills_storage(tensor)
          ? insert(tensor, tensor.new_empty({tensor.numel()}, tensor.options().dtype(dtype).device(side)))
          : create(tensor, dtype, side);
  const at::Tensor target = twin->view_for(tensor);
  fill();
  if (fits && !fills_storage(tensor)) refresh(*twin, tensor);
  intercept::overwrite(target, values);
  return twin;
}

TwinRef Twins::replace(const at::Tensor& tensor, const at::Tensor& values, at::ScalarType dtype) {
  Twin* known = peek(tensor);
  if (known != nullptr && known->real_dtype == tensor.scalar_type() &&
      known->values.numel() == elements_of_storage(tensor) && !known->checksum.has_gaps())
    seal(*known, tensor);  // or put() would copy whole blocks, over the twins of its neighbours
  TwinRef twin = put(tensor, values, dtype, /*may_adopt=*/false);
  seal(*twin, tensor);
  ++twin->refreshes;  // no tape knows these values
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

void Twins::start_afresh() {
  const bool keeps_some = std::ranges::any_of(twins_, [](const auto& entry) {
    return entry.second->is_quantized() && !entry.second->real.expired();
  });
  drop_if([&](const Twin& twin) {
    return !keeps_some || twin.is_parked ||
           !(twin.is_quantized() || twin.lineage.role == Lineage::Role::kRange);
  });
}

void Twins::tidy() {
  if (bytes_ > next_sweep_) drop_if([](const Twin& /*twin*/) { return false; });
}

void Twins::for_each(c10::function_ref<void(const TwinRef&)> visit) {
  for (const auto& [storage, twin] : twins_) {
    if (!twin->real.expired() && !twin->is_parked) visit(twin);
  }
}

std::int64_t Twins::drop_all() {
  const std::int64_t count =
      std::ranges::count_if(twins_, [](const auto& each) { return !each.second->real.expired(); });
  drop_if([](const Twin& /*twin*/) { return true; });
  return count;
}

}  // namespace freebench::perturb
