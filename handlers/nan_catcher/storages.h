// What is known of each storage at the time of a call. What it holds is known later: see rules::StorageState.
#pragma once

#include <ATen/core/Tensor.h>

#include "intercept/storage_table.h"
#include "rules/nan_origins.h"

namespace freebench::handlers {

struct ScannedStorage {
  std::shared_ptr<rules::StorageState> state = std::make_shared<rules::StorageState>();
  /// Of what it may hold that no scanned call has written.
  rules::NanSource source = rules::NanSource::kBatch;
  std::shared_ptr<const Label> allocation;  ///< while that is uninitialised memory
  std::int64_t known_in = -1;               ///< the stretch in which all of it was scanned
  std::int64_t seen_in = -1;
  bool is_weight = false;
  bool is_gradient = false;
};

class ScannedStorages : public intercept::StorageTable<ScannedStorage> {
 public:
  /// The reference lasts until the next call.
  Entry& operator[](const at::Tensor& tensor) {
    Entry* known = find(intercept::storage_of(tensor));
    return known != nullptr ? *known : set(tensor, {.seen_in = stretch_});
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

 private:
  std::int64_t stretch_ = 0;
};

}  // namespace freebench::handlers
