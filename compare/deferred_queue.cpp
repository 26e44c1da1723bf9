#include "compare/deferred_queue.h"

namespace freebench::compare {

void DeferredQueue::enqueue(const std::string& op, std::function<void()> work) {
  constexpr std::size_t kMostWaiting = 1 << 17;  // for a program that ends no more steps
  std::unique_lock lock(mutex_);
  waiting_.emplace_back(&op, std::move(work));
  if (waiting_.size() < kMostWaiting) return;
  lock.unlock();
  flush();
}

void DeferredQueue::flush() {
  std::unique_lock lock(mutex_);
  auto waiting = std::exchange(waiting_, {});
  lock.unlock();
  attempt(counter_, "the read from the device", [&] { readout_.read(); });
  for (auto& [op, work] : waiting) attempt(counter_, *op, std::exchange(work, nullptr));
}

}  // namespace freebench::compare
