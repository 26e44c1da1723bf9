#include "intercept/internal_ops_guard.h"

#include <ATen/SavedTensorHooks.h>

#include <atomic>

#include "intercept/autocast.h"
#include "intercept/hook.h"

namespace freebench::intercept {
namespace {

class IgnoreWarnings final : public c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

c10::WarningHandler* ignore_warnings() {
  static IgnoreWarnings handler;
  return &handler;
}

std::atomic<int> stopwatches = 0;
std::atomic<std::int64_t> internal_nanoseconds = 0;
thread_local bool is_timed = false;

}  // namespace

InternalOpsGuard::Stopwatch::Stopwatch() : start_(internal_nanoseconds) { ++stopwatches; }
InternalOpsGuard::Stopwatch::~Stopwatch() { --stopwatches; }
double InternalOpsGuard::Stopwatch::seconds() const {
  return 1e-9 * static_cast<double>(internal_nanoseconds - start_);
}

InternalOpsGuard::InternalOpsGuard()
    : keys_(c10::DispatchKeySet(kHookKey) | c10::autocast_dispatch_keyset | c10::python_ks),
      autograd_(c10::AutogradState::get_tls_state()),
      warnings_(ignore_warnings()),
      was_tracing_(at::SavedTensorDefaultHooks::set_tracing(true)),  // which defers the hooks
      was_caching_(set_autocast_cache(false)) {
  c10::AutogradState::get_tls_state().set_grad_mode(false);
  c10::AutogradState::get_tls_state().set_fw_grad_mode(false);
  c10::AutogradState::get_tls_state().set_multithreading_enabled(
      false);  // a device's thread may be waiting for us
  if (stopwatches > 0 && !std::exchange(is_timed, true)) start_ = std::chrono::steady_clock::now();
}

InternalOpsGuard::~InternalOpsGuard() {
  if (start_) {
    internal_nanoseconds += std::chrono::nanoseconds(std::chrono::steady_clock::now() - *start_).count();
    is_timed = false;
  }
  set_autocast_cache(was_caching_);
  at::SavedTensorDefaultHooks::set_tracing(was_tracing_);
  c10::AutogradState::set_tls_state(autograd_);
}

}  // namespace freebench::intercept
