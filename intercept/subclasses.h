// Calls on a tensor subclass, such as a DTensor, are checked on the plain tensors within it.
#pragma once

#include <c10/util/ScopeExit.h>
#include <freebench/host.h>

#include "common/attempt.h"
#include "intercept/hook.h"

namespace freebench::intercept {

/// For a listener that takes each of those inner calls as a call of its own.
class Subclasses {
 public:
  /// Runs the real call, and returns true, if it is on a subclass. One that comes to no plain tensor is a
  /// skip.
  static bool pass_on(Call& call, Listener& listener, Host& host, SkipCounter& counter) {
    if (!call.has_subclass()) {
      if (are_entered()) *reached_plain = true;
      return false;
    }
    bool reached = false;
    bool* const outer = std::exchange(reached_plain, are_entered() ? reached_plain : &reached);
    const auto leave = c10::make_scope_exit([&] {
      reached_plain = outer;
      if (outer == nullptr && !reached) counter.skipped(Skip::kSubclass);
    });
    host.within_subclass([&] { call.proceed(&listener); });
    return true;
  }

  static bool are_entered() { return reached_plain != nullptr; }

 private:
  static inline thread_local bool* reached_plain = nullptr;
};

}  // namespace freebench::intercept
