// The real inputs of one call, and their file. docs/report.md describes it.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <span>

#include "common/label.h"
#include "handlers/safetensors.h"
#include "intercept/replay.h"
#include "rules/verdict.h"

namespace freebench {

/// A copy, on the host, of all that is needed to make the call again.
class CallSnapshot {
 public:
  /// Null if it would take more than `most_bytes`, or an argument has no spelling in JSON.
  static std::shared_ptr<const CallSnapshot> of(const intercept::Replay& replay,
                                                std::span<const at::Tensor> cotangents,
                                                std::int64_t most_bytes);

  [[nodiscard]] std::int64_t bytes() const { return static_cast<std::int64_t>(data_.bytes()); }

  /// The content of a safetensors file. `settings` are those of the run, as names and values.
  [[nodiscard]] std::string file(const Label& label, const Verdict& verdict,
                                 const std::map<std::string, std::string>& settings) const;

 private:
  std::string call_;  // JSON
  SafetensorsWriter data_;
};

}  // namespace freebench
