// Something for each storage, which does not keep the storage's memory alive.
#pragma once

#include <ATen/core/Tensor.h>

#include <unordered_map>

#include "intercept/tensors.h"

namespace freebench::intercept {

template <class Value>
class StorageTable {
 public:
  struct Entry : Value {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  ///< which keeps its address from being used again
  };

  /// Null if the storage is new, or has gone.
  Entry* find(const c10::StorageImpl* address) {
    const auto found = entries_.find(address);
    return found == entries_.end() || found->second.storage.expired() ? nullptr : &found->second;
  }

  Entry& set(const at::Tensor& tensor, Value value) {
    if (entries_.size() >= next_cleaning_) clean();
    Entry entry{std::move(value), tensor.storage().getWeakStorageImpl()};
    return entries_.insert_or_assign(storage_of(tensor), std::move(entry)).first->second;
  }
  void erase(const at::Tensor& tensor) { entries_.erase(storage_of(tensor)); }

  /// Forgets the storages that have gone.
  void clean() {
    std::erase_if(entries_, [](const auto& each) { return each.second.storage.expired(); });
    next_cleaning_ = (2 * entries_.size()) + 256;
  }
  [[nodiscard]] const auto& entries() const { return entries_; }

 private:
  std::unordered_map<const c10::StorageImpl*, Entry> entries_;
  std::size_t next_cleaning_ = 256;
};

}  // namespace freebench::intercept
