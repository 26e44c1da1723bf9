// Memory that `empty` has given and that nothing has filled yet would differ between equal runs.
#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>
#include <unordered_map>

#include "intercept/hook.h"

namespace freebench::record {

/// Safe to use from several threads.
class UninitialisedStorages {
 public:
  /// After a call of Family::kUninitialised.
  void add_results(const intercept::Call& call);

  /// Before any other call: whether it passes a blank tensor on, or writes into one and may leave a part of
  /// it so. What a call reads, or overwrites whole, is blank no more.
  bool fills_in_part(const intercept::Call& call);

 private:
  std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> storages_;
  std::size_t next_cleaning_ = 256;
};

}  // namespace freebench::record
