#pragma once

#include <c10/core/AutogradState.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/Exception.h>

#include <chrono>
#include <optional>

namespace freebench::intercept {

/// While it lives, this thread's operators are freebench's own. The hook, autocast and its cache, the user's
/// dispatch modes, saved-tensor hooks (checkpointing counts their calls) and warnings notice none of them,
/// and no graph is recorded.
class InternalOpsGuard {
 public:
  InternalOpsGuard();
  ~InternalOpsGuard();
  InternalOpsGuard(const InternalOpsGuard&) = delete;
  InternalOpsGuard& operator=(const InternalOpsGuard&) = delete;

  /// While a Stopwatch lives, it adds up the time that all threads spend within one.
  class Stopwatch {
   public:
    Stopwatch();
    ~Stopwatch();
    Stopwatch(const Stopwatch&) = delete;
    Stopwatch& operator=(const Stopwatch&) = delete;

    [[nodiscard]] double seconds() const;

   private:
    std::int64_t start_;
  };

 private:
  c10::impl::ExcludeDispatchKeyGuard keys_;
  c10::AutogradState autograd_;
  c10::WarningUtils::WarningHandlerGuard warnings_;
  bool was_tracing_;
  bool was_caching_;
  std::optional<std::chrono::steady_clock::time_point> start_;
};

}  // namespace freebench::intercept
