// How large each result was in earlier steps.
#pragma once

#include <c10/util/hash.h>

#include <algorithm>
#include <tuple>
#include <unordered_map>

#include "rules/error_state.h"

namespace freebench::handlers {

/// As a model converges, its residuals and gradients shrink while their errors stay as they were. Such a
/// result is judged on the scale that it used to have.
class History {
 public:
  /// Notes a result's norm, and returns the largest that it had in an earlier step; 0 if there was none.
  double note(const rules::Kernel& kernel, std::size_t result, std::int64_t count, double norm) {
    const Key key{kernel.label.place,   kernel.op, kernel.label.stage == Stage::kForward,
                  kernel.label.ordinal, result,    count};
    if (entries_.size() >= kMostEntries && !entries_.contains(key)) return 0;
    Entry& entry = entries_[key];
    if (std::exchange(entry.step, step_) != step_) entry.earlier = entry.all;
    entry.all = std::max(entry.all, norm);
    return entry.earlier;
  }

  void end_step() {
    if (++step_ % kMemory == 0)
      std::erase_if(entries_, [&](const auto& each) { return each.second.step < step_ - kMemory; });
  }

 private:
  static constexpr std::size_t kMostEntries = 1 << 18;  // for a program that ends no step
  static constexpr std::int64_t kMemory = 16;  // steps for which a result that does not recur is kept

  using Key = std::tuple<const Place*, const Operator*, bool, std::int64_t, std::size_t, std::int64_t>;
  struct Entry {
    double earlier = 0;
    double all = 0;
    std::int64_t step = -1;
  };
  std::unordered_map<Key, Entry, c10::hash<Key>> entries_;
  std::int64_t step_ = 0;
};

}  // namespace freebench::handlers
