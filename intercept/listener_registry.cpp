#include "intercept/listener_registry.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>

namespace freebench::intercept::listener_registry {
namespace {

struct Registration {
  std::thread::id thread;
  std::shared_ptr<Listener> listener;
  bool is_muted = false;
};

struct Registry {
  [[nodiscard]] const Registration* own() const {
    const auto found =
        std::ranges::find(list.rbegin(), list.rend(), std::this_thread::get_id(), &Registration::thread);
    return found == list.rend() ? nullptr : &*found;
  }

  std::mutex mutex;
  std::vector<Registration> list;  // in order of arrival
};

std::atomic<std::uint64_t> changes = 1;

/// Outlives every thread. A forked child (a DataLoader's worker) inherits the key, but nobody would read its
/// findings; nor may it destroy the listeners, whose locks other threads may have held.
Registry& registry() {
  static Registry* current = [] {
    pthread_atfork(nullptr, nullptr, [] {
      current = new Registry;
      ++changes;
    });
    return new Registry;
  }();
  return *current;
}

void change(const auto& work) {
  const std::scoped_lock lock(registry().mutex);
  work(registry().list);
  ++changes;
}

}  // namespace

void add(std::shared_ptr<Listener> listener) {
  change([&](auto& list) {
    list.push_back({.thread = std::this_thread::get_id(), .listener = std::move(listener)});
  });
}

void remove(const Listener* listener) {
  change([&](auto& list) {
    std::erase_if(list, [&](const Registration& entry) { return entry.listener.get() == listener; });
  });
}

void mute(const Listener* listener, bool is_muted) {
  change([&](auto& list) {
    for (Registration& entry : list) {
      if (entry.listener.get() == listener) entry.is_muted = is_muted;
    }
  });
}

bool watches_this_thread() {
  const std::scoped_lock lock(registry().mutex);
  const Registration* own = registry().own();
  return own != nullptr && !own->is_muted;
}

std::shared_ptr<Listener> current() {
  thread_local struct {
    std::uint64_t changes = 0;
    std::weak_ptr<Listener> listener;
  } known;
  if (known.changes != changes.load(std::memory_order_acquire)) {
    const std::scoped_lock lock(registry().mutex);
    const Registration* entry = registry().own();
    if (entry == nullptr && !registry().list.empty()) entry = &registry().list.back();
    known = {.changes = changes, .listener = entry != nullptr ? entry->listener : nullptr};
  }
  return known.listener.lock();
}

}  // namespace freebench::intercept::listener_registry
