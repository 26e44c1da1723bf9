#pragma once

#include <freebench/host.h>

#include <mutex>

namespace freebench {

/// The thread that holds `mutex` may need the host's own lock, which this one may hold.
template <class Mutex>
std::unique_lock<Mutex> lock_unblocking_host(Mutex& mutex, Host& host) {
  std::unique_lock lock(mutex, std::try_to_lock);
  if (!lock) host.let_others_run([&] { lock.lock(); });
  return lock;
}

}  // namespace freebench
