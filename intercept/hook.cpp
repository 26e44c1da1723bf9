#include "intercept/hook.h"

#include <ATen/SequenceNumber.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/ones_like_ops.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>

#include "intercept/audience.h"
#include "intercept/graph.h"
#include "intercept/passage.h"

namespace freebench::intercept {
namespace {

thread_local const Redirection* innermost = nullptr;
thread_local bool has_joined = false;
std::atomic<bool> dropout_is_removed = false;

void fallback(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const Operator& op = describe(handle);
  if (op.dropout_rate && dropout_is_removed) Call(handle, op, keys, *stack).values()[*op.dropout_rate] = 0.0;
  const Passage passage(op);
  if (passage.is_wanted()) {
    Passage::deliver(handle, keys, stack);
  } else {
    handle.redispatchBoxed(keys & kBelowHook, stack);
  }
}

/// Registers the hook if need be, and turns it on or off for this thread.
void update_key() {
  [[maybe_unused]] static const torch::Library* const library = [] {
    auto owned = std::make_unique<torch::Library>(torch::Library::IMPL, "_", kHookKey, __FILE__, __LINE__);
    try {
      owned->fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
    } catch (const c10::Error&) {
      throw std::runtime_error(
          "freebench needs the dispatch key DeferredInit, and another library (such as torchdistx) has taken "
          "it. Run without importing that library.");
    }
    register_shortcuts();
    return owned.release();
  }();
  c10::impl::tls_set_dispatch_key_included(kHookKey,
                                           audience::hears_this_thread() || has_joined || dropout_is_removed);
}

/// backward() makes the gradient of its root with ones_like.
at::Tensor seed_gradient(c10::DispatchKeySet keys, const at::Tensor& self,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
                         std::optional<at::Device> device, std::optional<bool> pinned,
                         std::optional<at::MemoryFormat> format) {
  if (self.requires_grad() && self.sym_numel().maybe_as_int() == 1) {
    if (const std::shared_ptr<Listener> listener = audience::current()) listener->backward_begins(self);
  }
  constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  return at::_ops::ones_like::redispatch(keys & kBelow, self, dtype, layout, device, pinned, format);
}

}  // namespace

Redirection::Redirection(Listener* listener, Passage* passage)
    : listener_(listener),
      passage_(passage),
      outer_(std::exchange(innermost, this)),
      was_excluded_(c10::impl::tls_is_dispatch_key_excluded(kHookKey)) {
  c10::impl::tls_set_dispatch_key_excluded(kHookKey, listener == nullptr);
}

Redirection::~Redirection() {
  c10::impl::tls_set_dispatch_key_excluded(kHookKey, was_excluded_);
  innermost = outer_;
}

Passage::Passage(const Operator& op) : op_(op) {
  if (innermost == nullptr) held_ = audience::current();
  listener_ = innermost == nullptr ? held_.get() : innermost->listener_;
  if (listener_ == nullptr) return;
  interest_ = listener_->interest_in(op);
  if (interest_ == Interest::kNodes) first_node_ = at::sequence_number::peek();
  unseen_.emplace(nullptr, this);
}

Passage::~Passage() {
  if (interest_ == Interest::kNodes && at::sequence_number::peek() != first_node_) listener_->made_nodes(op_);
}

void Passage::deliver(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                      std::vector<c10::IValue>* stack) {
  const Passage& passage = *innermost->passage_;
  Call call(handle, passage.op_, keys, *stack);
  passage.listener_->on_call(call);
}

Call::Call(const c10::OperatorHandle& handle, const Operator& op, c10::DispatchKeySet keys,
           std::vector<c10::IValue>& stack)
    : handle_(handle), op_(op), keys_(keys), stack_(stack), base_(stack.size() - op_.arguments.size()) {}

bool Call::has_subclass() const {
  if (!keys_.has(c10::DispatchKey::Python)) return false;
  bool found = false;  // a dispatch mode sets the key too
  const auto look_at = [&](const c10::IValue& value) {
    found = found || (value.isTensor() && value.toTensor().key_set().has(c10::DispatchKey::Python));
  };
  for (const c10::IValue& value : values()) {
    look_at(value);
    if (value.isList()) std::ranges::for_each(value.toListRef(), look_at);
  }
  return found;
}

void Call::proceed(Listener* inner) {
  std::optional<Redirection> seen;
  if (inner != nullptr) seen.emplace(inner);
  handle_.redispatchBoxed(keys_ & kBelowHook, &stack_);
}

Listening::Listening(std::shared_ptr<Listener> listener) : listener_(std::move(listener)) {
  update_key();  // if it throws, there is no seat to take back
  audience::add(listener_);
  update_key();
}

Listening::~Listening() {
  audience::remove(listener_.get());
  update_key();
}

bool Listening::mute(bool wanted) {
  if (std::this_thread::get_id() != thread_ || running_node() || innermost != nullptr) return is_muted_;
  if (wanted && c10::InferenceMode::is_enabled()) return is_muted_;
  if (std::exchange(is_muted_, wanted) != wanted) audience::mute(listener_.get(), wanted);
  update_key();
  return wanted;
}

void join_listeners() {
  has_joined = true;
  update_key();
}

bool is_guest() { return has_joined && !audience::hears_this_thread(); }

void watch_losses() {
  [[maybe_unused]] static const torch::Library* const library = [] {
    auto* owned =
        new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
    owned->impl("ones_like", TORCH_FN(seed_gradient));
    return owned;
  }();
}

void remove_dropout() {
  dropout_is_removed = true;
  update_key();
}

}  // namespace freebench::intercept
