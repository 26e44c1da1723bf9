// A call's way through the hook. The boxed fallback and the unboxed shortcuts share it.
#pragma once

#include <memory>

#include "intercept/hook.h"

namespace freebench::intercept {

inline constexpr c10::DispatchKeySet kBelowHook(c10::DispatchKeySet::FULL_AFTER, kHookKey);

class Passage;

/// While it lives, this thread's calls go to `listener` or, if it is null, to nobody. Excluding the key is
/// only the quick way to nobody: a Python dispatch mode puts the key set back as it was outside the hook.
class Redirection {
 public:
  explicit Redirection(Listener* listener, Passage* passage = nullptr);
  ~Redirection();
  Redirection(const Redirection&) = delete;
  Redirection& operator=(const Redirection&) = delete;

 private:
  friend class Passage;
  Listener* listener_;
  Passage* passage_;
  const Redirection* outer_;
  bool was_excluded_;
};

/// Finds the call's listener, and hides the calls within it for as long as it lives.
class Passage {
 public:
  explicit Passage(const Operator& op);
  ~Passage();
  Passage(const Passage&) = delete;
  Passage& operator=(const Passage&) = delete;

  /// If so, hand the call to deliver(). If not, dispatch it below the hook.
  [[nodiscard]] bool is_wanted() const { return interest_ == Interest::kCall; }

  /// For the thread's innermost Passage.
  static void deliver(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                      std::vector<c10::IValue>* stack);

 private:
  const Operator& op_;
  std::shared_ptr<Listener> held_;
  Listener* listener_ = nullptr;
  Interest interest_ = Interest::kNone;
  std::uint64_t first_node_ = 0;
  std::optional<Redirection> unseen_;
};

/// Gives the commonest operators kernels that box their arguments only if a listener wants them.
void register_shortcuts();

}  // namespace freebench::intercept
