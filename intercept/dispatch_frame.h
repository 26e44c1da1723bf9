// A call's way through the hook. The boxed fallback and the unboxed shortcuts share it.
#pragma once

#include <memory>

#include "intercept/hook.h"

namespace freebench::intercept {

inline constexpr c10::DispatchKeySet kBelowHook(c10::DispatchKeySet::FULL_AFTER, kHookKey);

class DispatchFrame;

/// While it lives, this thread's calls go to `listener` or, if it is null, to nobody. Excluding the key is
/// only the quick way to nobody: a Python dispatch mode puts the key set back as it was outside the hook.
class ListenerGuard {
 public:
  explicit ListenerGuard(Listener* listener, DispatchFrame* frame = nullptr);
  ~ListenerGuard();
  ListenerGuard(const ListenerGuard&) = delete;
  ListenerGuard& operator=(const ListenerGuard&) = delete;

 private:
  friend class DispatchFrame;
  Listener* listener_;
  DispatchFrame* frame_;
  const ListenerGuard* outer_;
  bool was_excluded_;
};

/// Finds the call's listener, and hides the calls within it for as long as it lives.
class DispatchFrame {
 public:
  explicit DispatchFrame(const Operator& op);
  ~DispatchFrame();
  DispatchFrame(const DispatchFrame&) = delete;
  DispatchFrame& operator=(const DispatchFrame&) = delete;

  /// If so, hand the call to deliver(). If not, dispatch it below the hook.
  [[nodiscard]] bool is_wanted() const { return interest_ == Interest::kCall; }

  /// For the thread's innermost DispatchFrame.
  static void deliver(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                      std::vector<c10::IValue>* stack);
  static void deliver(const OpaqueCall& opaque, std::vector<c10::IValue>& stack);

  /// Who would get this thread's next call; null if nobody.
  static std::shared_ptr<Listener> listener();

 private:
  const Operator& op_;
  std::shared_ptr<Listener> held_;
  Listener* listener_ = nullptr;
  Interest interest_ = Interest::kNone;
  std::uint64_t first_node_ = 0;
  std::optional<ListenerGuard> unseen_;
};

/// Gives the commonest operators kernels that box their arguments only if a listener wants them.
void register_shortcuts();

}  // namespace freebench::intercept
