// The dispatcher hook: a fallback on the DeferredInit key, which lies above autocast and autograd.
#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <span>
#include <thread>
#include <vector>

#include "common/operator.h"
#include "intercept/opaque.h"

namespace freebench::intercept {

/// Cached. The result lasts for the life of the process.
const Operator& describe(const c10::OperatorHandle& handle);

class Listener;

/// One call on its way through the dispatcher.
class Call {
 public:
  Call(const c10::OperatorHandle& handle, const Operator& op, c10::DispatchKeySet keys,
       std::vector<c10::IValue>& stack);
  Call(const OpaqueCall& opaque, const Operator& op, std::vector<c10::IValue>& stack)
      : opaque_(&opaque), op_(op), stack_(stack), base_(0) {}

  /// The same call, to be looked at with other values.
  Call(const Call& call, std::vector<c10::IValue>& values)
      : handle_(call.handle_),
        opaque_(call.opaque_),
        op_(call.op_),
        keys_(call.keys_),
        stack_(values),
        base_(0) {}

  /// Null for a call of the dispatcher's.
  [[nodiscard]] const OpaqueCall* opaque() const { return opaque_; }
  [[nodiscard]] const Operator& op() const { return op_; }
  [[nodiscard]] c10::DispatchKeySet keys() const { return keys_; }

  /// The arguments before proceed(), the results after it.
  [[nodiscard]] std::span<c10::IValue> values() const { return std::span(stack_).subspan(base_); }

  /// Whether an argument is a tensor subclass, which passes the call on to the plain tensors within it.
  [[nodiscard]] bool has_subclass() const;

  /// Whether it copies from a device to the host, and returns before the values are there.
  [[nodiscard]] bool arrives_later() const;

  /// Whether it is a composite that has no kernel of its own for this backend.
  [[nodiscard]] bool decomposes() const;

  /// Runs the real operator. The operators that it calls in turn go to `inner`, or are not seen.
  void proceed(Listener* inner = nullptr);
  /// In place of that.
  void answer(const std::vector<c10::IValue>& results) {
    stack_.resize(base_);
    stack_.insert(stack_.end(), results.begin(), results.end());
  }

 private:
  const c10::OperatorHandle* handle_ = nullptr;
  const OpaqueCall* opaque_ = nullptr;
  const Operator& op_;
  c10::DispatchKeySet keys_;
  std::vector<c10::IValue>& stack_;
  std::size_t base_;
};

enum class Interest : std::uint8_t {
  kNone,
  kNodes,  ///< only whether it adds to autograd's graph
  kCall,
};

class Listener {
 public:
  virtual ~Listener() = default;

  /// Asked first, of every call. Unless the answer is kCall, the call's arguments need not even be boxed.
  virtual Interest interest_in(const Operator& /*op*/) { return Interest::kCall; }
  virtual void made_nodes(const Operator& /*op*/) noexcept {}
  /// See watch_losses().
  virtual void backward_begins(const at::Tensor& /*loss*/) {}

  /// See their namesakes in opaque.h.
  virtual OpaqueMode opaque_mode() { return OpaqueMode::kNothing; }
  virtual void forget_values(std::span<const at::Tensor> /*tensors*/) {}
  virtual std::shared_ptr<BackwardCheck> check_backward(const BackwardCheck::Function& /*function*/) {
    return nullptr;
  }

  /// Must call `call.proceed()` exactly once. Other operators that it runs are not seen.
  virtual void on_call(Call& call) = 0;
};

/// Sends the calls of this thread, and of the backward passes that it starts, to a listener.
class ListenerHandle {
 public:
  /// Throws std::runtime_error if another library holds the dispatch key.
  explicit ListenerHandle(std::shared_ptr<Listener> listener);
  ~ListenerHandle();
  ListenerHandle(const ListenerHandle&) = delete;
  ListenerHandle& operator=(const ListenerHandle&) = delete;

  /// While it is muted, its thread's calls do not enter the hook at all. Returns whether it is muted now:
  /// only its own thread can change that, and not where torch would put the thread's keys back later.
  bool mute(bool wanted);

 private:
  std::shared_ptr<Listener> listener_;
  std::thread::id thread_ = std::this_thread::get_id();
  bool is_muted_ = false;
};

/// Sends this thread's calls to the newest listener of any thread, for as long as there is one.
void join_listeners();
/// Whether this thread has done so, and has no listener of its own.
bool is_joined_thread();

/// From now on listeners hear of each backward pass that starts from one number, even while they are muted.
void watch_losses();

/// From now on, every dropout rate that this thread passes to an operator is taken as zero.
void remove_dropout();

/// The key of the hook. Exclude it to run operators unseen.
inline constexpr c10::DispatchKey kHookKey = c10::DispatchKey::DeferredInit;

}  // namespace freebench::intercept
