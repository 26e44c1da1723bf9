// The tensors that the program has had from empty(), zeros() and their like, and that no operator has written
// since.
#pragma once

#include <ATen/core/Tensor.h>

#include <deque>

#include "compare/checksums.h"
#include "intercept/tensors.h"
#include "perturb/shadow/storage_checksum.h"

namespace freebench::perturb {

/// It keeps the last few.
class EmptyTensors {
 public:
  /// Unless it `may_wait` for a device, it will not notice a kernel that bypasses the dispatcher.
  void add(const at::Tensor& tensor, bool is_uninitialised, bool may_wait) {
    constexpr std::size_t kMost = 32;
    if (entries_.size() == kMost) entries_.pop_front();
    entries_.push_back({tensor.storage().getWeakStorageImpl(), version_of(tensor), is_uninitialised});
    if (may_wait)
      entries_.back().checksum.renew(compare::flat_view(tensor.storage(), tensor.scalar_type()), nullptr);
  }
  void is_written(const at::Tensor& tensor) {
    if (!entries_.empty()) std::erase_if(entries_, [&](const Entry& each) { return each.is_of(tensor); });
  }
  void clear() { entries_.clear(); }

  [[nodiscard]] bool is_uninitialised(const at::Tensor& tensor) const {
    const Entry* entry = find(tensor);
    return entry != nullptr && entry->is_uninitialised && !entry->has_changed(tensor);
  }
  /// By a kernel that bypasses the dispatcher.
  [[nodiscard]] bool was_filled_unseen(const at::Tensor& tensor) const {
    const Entry* entry = find(tensor);
    return entry != nullptr && entry->version == version_of(tensor) && entry->has_changed(tensor);
  }

 private:
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    std::int64_t version;
    bool is_uninitialised;
    StorageChecksum checksum;

    [[nodiscard]] bool is_of(const at::Tensor& tensor) const {
      return storage._unsafe_get_target() == intercept::storage_of(tensor);
    }
    [[nodiscard]] bool has_changed(const at::Tensor& tensor) const {
      const at::Tensor flat = compare::flat_view(tensor.storage(), tensor.scalar_type());
      return !checksum.is_open() && checksum.differs_from(flat);
    }
  };

  /// It shows the writes of operators that were filtered out.
  static std::int64_t version_of(const at::Tensor& tensor) {
    return tensor.is_inference() ? 0 : tensor._version();
  }

  [[nodiscard]] const Entry* find(const at::Tensor& tensor) const {
    const auto entry = std::ranges::find_if(entries_, [&](const Entry& each) { return each.is_of(tensor); });
    return entry == entries_.end() ? nullptr : &*entry;
  }

  std::deque<Entry> entries_;
};

}  // namespace freebench::perturb
