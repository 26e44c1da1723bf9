#pragma once

#include <c10/core/AutogradState.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/Exception.h>

namespace freebench::intercept {

/// While it lives, this thread's operators are freebench's own. The hook, autocast and its cache, the user's
/// dispatch modes, saved-tensor hooks (checkpointing counts their calls) and warnings notice none of them,
/// and no graph is recorded.
class Aside {
 public:
  Aside();
  ~Aside();
  Aside(const Aside&) = delete;
  Aside& operator=(const Aside&) = delete;

 private:
  c10::impl::ExcludeDispatchKeyGuard keys_;
  c10::AutogradState autograd_;
  c10::WarningUtils::WarningHandlerGuard warnings_;
  bool was_tracing_;
  bool was_caching_;
};

}  // namespace freebench::intercept
