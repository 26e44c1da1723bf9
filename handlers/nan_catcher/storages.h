// What is known of each storage at the time of a call. What it holds is known later: see rules::StorageState.
#pragma once

#include <ATen/core/Tensor.h>

#include <unordered_map>

#include "intercept/tensors.h"
#include "rules/nan_origins.h"

namespace freebench::handlers {

class ScannedStorages {
 public:
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  ///< which keeps its address from being used again
    std::shared_ptr<rules::StorageState> state = std::make_shared<rules::StorageState>();
    /// Of what it may hold that no scanned call has written.
    rules::NanSource source = rules::NanSource::kBatch;
    std::int64_t known_in = -1;  ///< the stretch in which all of it was scanned
    std::int64_t seen_in = -1;
    bool is_weight = false;
    bool is_gradient = false;
  };

  /// The reference lasts until the next call.
  Entry& operator[](const at::Tensor& tensor) {
    const c10::StorageImpl* address = intercept::storage_of(tensor);
    if (const auto found = entries_.find(address); found != entries_.end()) return found->second;
    if (entries_.size() >= next_cleaning_) clean();
    return entries_
        .emplace(address, Entry{.storage = tensor.storage().getWeakStorageImpl(), .seen_in = stretch_})
        .first->second;
  }

  /// Null if the storage is new, or has gone.
  Entry* find(const c10::StorageImpl* address) {
    const auto found = entries_.find(address);
    return found == entries_.end() || found->second.storage.expired() ? nullptr : &found->second;
  }

  [[nodiscard]] bool is_known(const Entry& entry) const { return entry.known_in == stretch_; }
  void know(Entry& entry) const { entry.known_in = entry.seen_in = stretch_; }
  /// Calls have run that were not scanned, and a new stretch begins.
  void lose_track() { ++stretch_; }

  [[nodiscard]] rules::NanSource source_of(const Entry& entry) const {
    using rules::NanSource;
    if (entry.source == NanSource::kOtherRank) return entry.source;
    if (entry.seen_in != stretch_ || (entry.is_weight && stretch_ > 0)) return NanSource::kUnscanned;
    return entry.is_weight && entry.source == NanSource::kBatch ? NanSource::kWeight : entry.source;
  }

  /// Forgets those that have gone.
  void clean() {
    std::erase_if(entries_, [](const auto& each) { return each.second.storage.expired(); });
    next_cleaning_ = (2 * entries_.size()) + 256;
  }
  [[nodiscard]] const auto& entries() const { return entries_; }

 private:
  std::unordered_map<const c10::StorageImpl*, Entry> entries_;
  std::size_t next_cleaning_ = 256;
  std::int64_t stretch_ = 0;
};

}  // namespace freebench::handlers
