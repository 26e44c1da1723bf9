// Who listens to which thread.
#pragma once

#include <memory>

#include "intercept/hook.h"

namespace freebench::intercept::listener_registry {

/// Each of these three concerns the calling thread.
void add(std::shared_ptr<Listener> listener);
void remove(const Listener* listener);
void mute(const Listener* listener, bool is_muted);

/// Whether the thread's newest listener is there and not muted.
bool watches_this_thread();

/// The thread's newest listener. Autograd's threads, and others that have none, get the newest of all.
std::shared_ptr<Listener> current();

}  // namespace freebench::intercept::listener_registry
