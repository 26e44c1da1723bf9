#include "intercept/hook.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>

namespace freebench::intercept {
namespace {

constexpr c10::DispatchKeySet kBelowHook(c10::DispatchKeySet::FULL_AFTER, kHookKey);

/// Who listens to which thread, in order of arrival.
class Audience {
 public:
  static Audience& instance() {
    static auto* const audience = new Audience;  // outlives every thread
    return *audience;
  }

  void add(std::shared_ptr<Listener> listener) {
    const std::scoped_lock lock(mutex_);
    seats_.push_back({.thread = std::this_thread::get_id(), .listener = std::move(listener)});
    forked_ = false;
  }

  /// Returns whether this thread still has a listener.
  bool remove(const Listener* listener) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(seats_, [&](const Seat& seat) { return seat.listener.get() == listener; });
    return std::ranges::count(seats_, std::this_thread::get_id(), &Seat::thread) > 0;
  }

  /// Autograd's threads inherit the key but have no seat: they get the newest listener.
  std::shared_ptr<Listener> current() {
    if (forked_) return nullptr;
    const std::scoped_lock lock(mutex_);
    const auto own =
        std::ranges::find(seats_.rbegin(), seats_.rend(), std::this_thread::get_id(), &Seat::thread);
    if (own != seats_.rend()) return own->listener;
    return seats_.empty() ? nullptr : seats_.back().listener;
  }

 private:
  struct Seat {
    std::thread::id thread;
    std::shared_ptr<Listener> listener;
  };

  /// A forked child (a DataLoader's worker) inherits the key, but nobody would read its findings.
  Audience() {
    pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                   [] {
                     instance().mutex_.unlock();
                     instance().forked_ = true;
                   });
  }

  std::mutex mutex_;
  std::vector<Seat> seats_;
  std::atomic<bool> forked_ = false;
};

/// Where the calls that this thread makes within another call go.
struct Nesting {
  bool within_call = false;
  Listener* listener = nullptr;
};
thread_local Nesting nesting;

std::atomic<bool> dropout_is_removed = false;

/// Sends this thread's calls to `listener` or, if it is null, to nobody. Excluding the key is only the quick
/// way to nobody: a Python dispatch mode puts the key set back as it was outside the hook.
auto redirect(Listener* listener) {
  const bool was_excluded = c10::impl::tls_is_dispatch_key_excluded(kHookKey);
  const Nesting before = std::exchange(nesting, {.within_call = true, .listener = listener});
  c10::impl::tls_set_dispatch_key_excluded(kHookKey, listener == nullptr);
  return c10::make_scope_exit([=] {
    c10::impl::tls_set_dispatch_key_excluded(kHookKey, was_excluded);
    nesting = before;
  });
}

void fallback(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (dropout_is_removed.load(std::memory_order_relaxed)) {
    const Call call(handle, keys, *stack);
    if (const auto rate = call.op().dropout_rate) call.values()[*rate] = 0.0;
  }
  std::shared_ptr<Listener> outer;
  Listener* listener = nesting.listener;
  if (!nesting.within_call) {
    outer = Audience::instance().current();
    listener = outer.get();
  }
  if (listener == nullptr) {
    handle.redispatchBoxed(keys & kBelowHook, stack);
    return;
  }
  const auto unseen = redirect(nullptr);
  Call call(handle, keys, *stack);
  listener->on_call(call);
}

void register_fallback() {
  [[maybe_unused]] static const torch::Library* const library = [] {
    auto owned = std::make_unique<torch::Library>(torch::Library::IMPL, "_", kHookKey, __FILE__, __LINE__);
    try {
      owned->fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
    } catch (const c10::Error&) {
      throw std::runtime_error(
          "freebench needs the dispatch key DeferredInit, and another library (such as torchdistx) has taken "
          "it. "
          "Run without importing that library.");
    }
    return owned.release();
  }();
}

}  // namespace

Call::Call(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, std::vector<c10::IValue>& stack)
    : handle_(handle),
      op_(describe(handle)),
      keys_(keys),
      stack_(stack),
      base_(stack.size() - op_.arguments.size()) {}

void Call::proceed(Listener* inner) {
  if (inner == nullptr) {
    handle_.redispatchBoxed(keys_ & kBelowHook, &stack_);
    return;
  }
  const auto seen = redirect(inner);
  handle_.redispatchBoxed(keys_ & kBelowHook, &stack_);
}

Listening::Listening(std::shared_ptr<Listener> listener) : listener_(std::move(listener)) {
  register_fallback();
  Audience::instance().add(listener_);
  c10::impl::tls_set_dispatch_key_included(kHookKey, true);
}

Listening::~Listening() {
  const bool has_listener = Audience::instance().remove(listener_.get());
  c10::impl::tls_set_dispatch_key_included(kHookKey, has_listener || dropout_is_removed);
}

void remove_dropout() {
  register_fallback();
  dropout_is_removed = true;
  c10::impl::tls_set_dispatch_key_included(kHookKey, true);
}

}  // namespace freebench::intercept
