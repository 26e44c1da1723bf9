// Note [Twins cross collectives]
// Under the option `trace`, each collective of floating values is made again with the twins, on the host and
// by the front, which has process groups of its own for that. A rank hands over its part just before the real
// call, and asks for the result only when the program has its own. All ranks have then handed over theirs, so
// the wait can have a limit.
#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <functional>
#include <optional>
#include <set>

#include "intercept/transfer.h"

namespace freebench::intercept {

/// What the engine knows of a step, beside its tensors.
struct StepFacts {
  std::int64_t step = 0;
  std::string precision;  ///< the coarsest, like the next
  std::string wide;
  std::set<std::string> not_followed;
  std::uint64_t targets = 0;  ///< the sum of the hashes of what the losses were given
  std::int64_t target_count = 0;
  std::uint64_t draws = 0;  ///< the same of the random values within modules
  bool has_reads = false;   ///< a rounded number went into Python
};

class TraceHost {
 public:
  struct Sent {
    std::vector<at::Tensor> values;  ///< in float64, on the host
    bool has_twin = false;
    bool is_whole = true;  ///< or the real values stand in for a twin that has failed
  };

  struct Received {
    at::Tensor values;  ///< flat, for all results; undefined if they are exact, or were not followed
    bool is_whole = true;
  };

  virtual ~TraceHost() = default;

  /// It does not wait. Its result does, and for a limited time.
  virtual std::function<Received()> cross(const Transfer& transfer, std::int64_t step, const Sent& sent) = 0;

  /// While the twins are still there. Returns the error of the whole job's gradient, if the step has one.
  virtual std::optional<double> end_step(const StepFacts& facts, const std::filesystem::path& folder) = 0;
};

}  // namespace freebench::intercept
