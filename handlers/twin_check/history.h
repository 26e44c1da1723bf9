// How large each result was in earlier steps.
#pragma once

#include <c10/util/hash.h>

#include <tuple>
#include <unordered_map>

#include "rules/error_state.h"
#include "rules/usual_size.h"

namespace freebench::handlers {

class History {
 public:
  /// Null if there is no room for it.
  rules::UsualSize* of(const rules::Kernel& kernel, std::size_t result, std::int64_t count) {
    const Key key{kernel.label.place,   kernel.op, kernel.label.stage == Stage::kForward,
                  kernel.label.ordinal, result,    count};
    if (entries_.size() >= kMostEntries && !entries_.contains(key)) return nullptr;
    rules::UsualSize& size = entries_[key];
    size.begin(step_);
    return &size;
  }

  void end_step() {
    if (++step_ % kMemory == 0)
      std::erase_if(entries_, [&](const auto& each) { return each.second.step() < step_ - kMemory; });
  }

 private:
  static constexpr std::size_t kMostEntries = 1 << 18;  // for a program that ends no step
  static constexpr std::int64_t kMemory = 16;  // steps for which a result that does not recur is kept

  using Key = std::tuple<const Place*, const Operator*, bool, std::int64_t, std::size_t, std::int64_t>;

  std::unordered_map<Key, rules::UsualSize, c10::hash<Key>> entries_;
  std::int64_t step_ = 0;
};

}  // namespace freebench::handlers
