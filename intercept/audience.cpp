#include "intercept/audience.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>

namespace freebench::intercept::audience {
namespace {

struct Seat {
  std::thread::id thread;
  std::shared_ptr<Listener> listener;
  bool is_muted = false;
};

struct Seats {
  [[nodiscard]] const Seat* own() const {
    const auto found =
        std::ranges::find(list.rbegin(), list.rend(), std::this_thread::get_id(), &Seat::thread);
    return found == list.rend() ? nullptr : &*found;
  }

  std::mutex mutex;
  std::vector<Seat> list;  // in order of arrival
};

std::atomic<std::uint64_t> changes = 1;

/// Outlives every thread. A forked child (a DataLoader's worker) inherits the key, but nobody would read its
/// findings; nor may it destroy the listeners, whose locks other threads may have held.
Seats& seats() {
  static Seats* current = [] {
    pthread_atfork(nullptr, nullptr, [] {
      current = new Seats;
      ++changes;
    });
    return new Seats;
  }();
  return *current;
}

void change(const auto& work) {
  const std::scoped_lock lock(seats().mutex);
  work(seats().list);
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
    std::erase_if(list, [&](const Seat& seat) { return seat.listener.get() == listener; });
  });
}

void mute(const Listener* listener, bool is_muted) {
  change([&](auto& list) {
    for (Seat& seat : list) {
      if (seat.listener.get() == listener) seat.is_muted = is_muted;
    }
  });
}

bool hears_this_thread() {
  const std::scoped_lock lock(seats().mutex);
  const Seat* own = seats().own();
  return own != nullptr && !own->is_muted;
}

std::shared_ptr<Listener> current() {
  thread_local struct {
    std::uint64_t changes = 0;
    std::weak_ptr<Listener> listener;
  } known;
  if (known.changes != changes.load(std::memory_order_acquire)) {
    const std::scoped_lock lock(seats().mutex);
    const Seat* seat = seats().own();
    if (seat == nullptr && !seats().list.empty()) seat = &seats().list.back();
    known = {.changes = changes, .listener = seat != nullptr ? seat->listener : nullptr};
  }
  return known.listener.lock();
}

}  // namespace freebench::intercept::audience
