#include "intercept/hook.h"

#include <ATen/SequenceNumber.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/ones_like_ops.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>

#include "intercept/dispatch_frame.h"
#include "intercept/graph.h"
#include "intercept/listener_registry.h"
#include "intercept/traverse.h"

namespace freebench::intercept {
namespace {

thread_local const ListenerGuard* innermost = nullptr;
thread_local bool has_joined = false;
std::atomic<bool> dropout_is_removed = false;

void fallback(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const Operator& op = describe(handle);
  if (op.dropout_rate && dropout_is_removed) Call(handle, op, keys, *stack).values()[*op.dropout_rate] = 0.0;
  const DispatchFrame frame(op);
  if (frame.is_wanted()) {
    DispatchFrame::deliver(handle, keys, stack);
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
  c10::impl::tls_set_dispatch_key_included(
      kHookKey, listener_registry::watches_this_thread() || has_joined || dropout_is_removed);
}

/// backward() makes the gradient of its root with ones_like.
at::Tensor seed_gradient(c10::DispatchKeySet keys, const at::Tensor& self,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
                         std::optional<at::Device> device, std::optional<bool> pinned,
                         std::optional<at::MemoryFormat> format) {
  if (self.requires_grad() && self.sym_numel().maybe_as_int() == 1) {
    if (const std::shared_ptr<Listener> listener = listener_registry::current())
      listener->backward_begins(self);
  }
  constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  return at::_ops::ones_like::redispatch(keys & kBelow, self, dtype, layout, device, pinned, format);
}

}  // namespace

ListenerGuard::ListenerGuard(Listener* listener, DispatchFrame* frame)
    : listener_(listener),
      frame_(frame),
      outer_(std::exchange(innermost, this)),
      was_excluded_(c10::impl::tls_is_dispatch_key_excluded(kHookKey)) {
  c10::impl::tls_set_dispatch_key_excluded(kHookKey, listener == nullptr);
}

ListenerGuard::~ListenerGuard() {
  c10::impl::tls_set_dispatch_key_excluded(kHookKey, was_excluded_);
  innermost = outer_;
}

DispatchFrame::DispatchFrame(const Operator& op) : op_(op) {
  if (innermost == nullptr) held_ = listener_registry::current();
  listener_ = innermost == nullptr ? held_.get() : innermost->listener_;
  if (listener_ == nullptr) return;
  interest_ = listener_->interest_in(op);
  if (interest_ == Interest::kNodes) first_node_ = at::sequence_number::peek();
  unseen_.emplace(nullptr, this);
}

DispatchFrame::~DispatchFrame() {
  if (interest_ == Interest::kNodes && at::sequence_number::peek() != first_node_) listener_->made_nodes(op_);
}

void DispatchFrame::deliver(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                            std::vector<c10::IValue>* stack) {
  const DispatchFrame& frame = *innermost->frame_;
  Call call(handle, frame.op_, keys, *stack);
  frame.listener_->on_call(call);
}

void DispatchFrame::deliver(const OpaqueCall& opaque, std::vector<c10::IValue>& stack) {
  const DispatchFrame& frame = *innermost->frame_;
  Call call(opaque, frame.op_, stack);
  frame.listener_->on_call(call);
}

std::shared_ptr<Listener> DispatchFrame::listener() {
  if (!c10::impl::tls_is_dispatch_key_included(kHookKey) || c10::impl::tls_is_dispatch_key_excluded(kHookKey))
    return nullptr;
  return innermost == nullptr ? listener_registry::current()
                              : std::shared_ptr<Listener>(std::shared_ptr<Listener>(), innermost->listener_);
}

Call::Call(const c10::OperatorHandle& handle, const Operator& op, c10::DispatchKeySet keys,
           std::vector<c10::IValue>& stack)
    : handle_(&handle), op_(op), keys_(keys), stack_(stack), base_(stack.size() - op_.arguments.size()) {}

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

bool Call::arrives_later() const {
  if (!op_.non_blocking || !values()[*op_.non_blocking].toBool()) return false;
  bool is_from_device = false;
  bool is_to_host = false;
  for (std::size_t i = 0; i < op_.arguments.size(); ++i) {
    const c10::IValue& value = values()[i];
    is_to_host = is_to_host || (value.isDevice() && value.toDevice().is_cpu());
    for_each_tensor(value, [&](const at::Tensor& each) {
      is_from_device = is_from_device || (op_.arguments[i].use == Argument::Use::kRead && !each.is_cpu());
      is_to_host = is_to_host || (i == 0 && each.is_cpu());
    });
  }
  return is_from_device && is_to_host;
}

bool Call::decomposes() const {
  if (!op_.composite) return false;
  const c10::DispatchKey backend =
      c10::toRuntimePerBackendFunctionalityKey(c10::DispatchKey::Dense, keys_.highestBackendKey());
  return !handle_->hasKernelForDispatchKey(backend);
}

void Call::proceed(Listener* inner) {
  std::optional<ListenerGuard> seen;
  if (inner != nullptr) seen.emplace(inner);
  if (opaque_ == nullptr) return handle_->redispatchBoxed(keys_ & kBelowHook, &stack_);
  stack_ = {opaque_->proceed()};
}

ListenerHandle::ListenerHandle(std::shared_ptr<Listener> listener) : listener_(std::move(listener)) {
  update_key();  // if it throws, there is no entry to take back
  listener_registry::add(listener_);
  update_key();
}

ListenerHandle::~ListenerHandle() {
  listener_registry::remove(listener_.get());
  update_key();
}

bool ListenerHandle::mute(bool wanted) {
  if (std::this_thread::get_id() != thread_ || running_node() || innermost != nullptr) return is_muted_;
  if (wanted && c10::InferenceMode::is_enabled()) return is_muted_;
  if (std::exchange(is_muted_, wanted) != wanted) listener_registry::mute(listener_.get(), wanted);
  update_key();
  return wanted;
}

void join_listeners() {
  has_joined = true;
  update_key();
}

bool is_joined_thread() { return has_joined && !listener_registry::watches_this_thread(); }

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
