#include "report/agenda.h"

#include "report/attempt.h"

namespace freebench {

void Agenda::put_off(const std::string& op, std::function<void()> work) {
  constexpr std::size_t kMostWaiting = 1 << 17;  // for a program that ends no more steps
  std::unique_lock lock(mutex_);
  waiting_.emplace_back(&op, std::move(work));
  if (waiting_.size() < kMostWaiting) return;
  lock.unlock();
  settle();
}

void Agenda::settle() {
  std::unique_lock lock(mutex_);
  auto waiting = std::exchange(waiting_, {});
  lock.unlock();
  attempt(ledger_, "the read from the device", [&] { readout_.read(); });
  for (auto& [op, work] : waiting) attempt(ledger_, *op, std::exchange(work, nullptr));
}

}  // namespace freebench
