// The dispatcher hook: a fallback on the DeferredInit key, which lies above autocast and autograd.
#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <span>
#include <vector>

#include "intercept/operator.h"

namespace freebench::intercept {

class Listener;

/// One call on its way through the dispatcher.
class Call {
 public:
  Call(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, std::vector<c10::IValue>& stack);

  [[nodiscard]] const Operator& op() const { return op_; }
  [[nodiscard]] c10::DispatchKeySet keys() const { return keys_; }

  /// The arguments before proceed(), the results after it.
  [[nodiscard]] std::span<c10::IValue> values() const { return std::span(stack_).subspan(base_); }

  /// Runs the real operator. The operators that it calls in turn go to `inner`, or are not seen.
  void proceed(Listener* inner = nullptr);

 private:
  const c10::OperatorHandle& handle_;
  const Operator& op_;
  c10::DispatchKeySet keys_;
  std::vector<c10::IValue>& stack_;
  std::size_t base_;
};

class Listener {
 public:
  virtual ~Listener() = default;

  /// Must call `call.proceed()` exactly once. Other operators that it runs are not seen.
  virtual void on_call(Call& call) = 0;
};

/// Sends the calls of this thread, and of the backward passes that it starts, to a listener.
class Listening {
 public:
  /// Throws std::runtime_error if another library holds the dispatch key.
  explicit Listening(std::shared_ptr<Listener> listener);
  ~Listening();
  Listening(const Listening&) = delete;
  Listening& operator=(const Listening&) = delete;

 private:
  std::shared_ptr<Listener> listener_;
};

/// From now on, every dropout rate that this thread passes to an operator is taken as zero.
void remove_dropout();

/// The key of the hook. Exclude it to run operators unseen.
inline constexpr c10::DispatchKey kHookKey = c10::DispatchKey::DeferredInit;

}  // namespace freebench::intercept
