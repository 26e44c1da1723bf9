#include "intercept/aside.h"

#include <ATen/SavedTensorHooks.h>

#include "intercept/autocast.h"
#include "intercept/hook.h"

namespace freebench::intercept {
namespace {

class Silence final : public c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

c10::WarningHandler* silence() {
  static Silence handler;
  return &handler;
}

}  // namespace

Aside::Aside()
    : keys_(c10::DispatchKeySet(kHookKey) | c10::autocast_dispatch_keyset | c10::python_ks),
      autograd_(c10::AutogradState::get_tls_state()),
      warnings_(silence()),
      was_tracing_(at::SavedTensorDefaultHooks::set_tracing(true)),  // which defers the hooks
      was_caching_(set_autocast_cache(false)) {
  c10::AutogradState::get_tls_state().set_grad_mode(false);
  c10::AutogradState::get_tls_state().set_fw_grad_mode(false);
}

Aside::~Aside() {
  set_autocast_cache(was_caching_);
  at::SavedTensorDefaultHooks::set_tracing(was_tracing_);
  c10::AutogradState::set_tls_state(autograd_);
}

}  // namespace freebench::intercept
