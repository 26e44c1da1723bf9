// What one call of a collective sends and receives.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

#include "intercept/hook.h"

namespace freebench::intercept {

struct Transfer {
  /// Before the real call, which must be of Family::kTransfers.
  explicit Transfer(const Call& call);

  /// For a sum or an average: what this rank adds to `received[index]`. Otherwise undefined.
  [[nodiscard]] at::Tensor own_share(std::size_t index) const;

  const Operator* op;
  std::vector<at::Tensor> sent;
  std::vector<at::Tensor> received;
  int rank = 0;  ///< within its group
  int ranks = 1;
  bool sums = false;
  bool averages = false;

  std::int64_t group = 0;  ///< its address
  int other = -1;          ///< the root, the source or the target; -1 for any source
  int tag = 0;
  int reduction = 0;                    ///< a c10d::ReduceOp::RedOpType
  std::vector<std::int64_t> sent_rows;  ///< for each rank, where one tensor is split unevenly; like the next
  std::vector<std::int64_t> received_rows;
};

/// After the real call: a function that tells, without waiting, whether the transfer has finished.
std::function<bool()> completion_of(const Call& call);

}  // namespace freebench::intercept
