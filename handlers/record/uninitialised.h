// Memory that `empty` has given and that nothing has filled yet would differ between equal runs.
#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>
#include <variant>

#include "intercept/hook.h"
#include "intercept/storage_table.h"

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
  intercept::StorageTable<std::monostate> storages_;
};

}  // namespace freebench::record
