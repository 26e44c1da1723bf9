#include "session/collectives.h"

#include <algorithm>

#include "intercept/aside.h"
#include "intercept/tensors.h"
#include "intercept/traverse.h"
#include "report/attempt.h"

namespace freebench {
namespace {

using intercept::Family;

/// Several transfers may be under way in different parts of one buffer.
bool overlap(const at::Tensor& a, const at::Tensor& b) {
  if (intercept::storage_of(a) != intercept::storage_of(b) || intercept::obstacle(a) ||
      intercept::obstacle(b))
    return false;
  const auto begin = [](const at::Tensor& each) { return each.storage_offset() * each.element_size(); };
  const auto end = [&](const at::Tensor& each) {
    return begin(each) + (intercept::extent_of(each) * each.element_size());
  };
  return begin(a) < end(b) && begin(b) < end(a);
}

}  // namespace

intercept::Interest Collectives::interest_in(const intercept::Operator& op) {
  return op.skip == Skip::kCollective ? intercept::Interest::kCall : intercept::Interest::kNone;
}

void Collectives::proceed(intercept::Call& call) {
  if (!call.op().is(Family::kTransfers)) return call.proceed(this);
  std::optional<Flight> flight;
  attempt(ledger_, *call.op().name, [&] {
    constexpr std::size_t kMostFlights = 256;  // for a program that neither uses its results nor ends a step
    if (const std::scoped_lock lock(mutex_); flights_.size() >= kMostFlights)
      flights_.front().has_finished = nullptr;
    land([](const Flight& each) { return !each.has_finished; }, /*is_used=*/false);
    const intercept::Aside aside;
    intercept::Transfer transfer(call);
    if (OnArrival on_arrival = on_departure_(transfer))
      flight.emplace(Flight{.transfer = std::move(transfer), .on_arrival = std::move(on_arrival)});
  });
  call.proceed();
  if (!flight) return;
  attempt(ledger_, *call.op().name, [&] {
    flight->has_finished = intercept::completion_of(call);
    intercept::Transfer& transfer = flight->transfer;
    flight->is_in_place = !transfer.sent.empty() && !transfer.received.empty() &&
                          transfer.sent[0].is_same(transfer.received[0]);
    transfer.sent.clear();
    const std::scoped_lock lock(mutex_);
    flights_.push_back(std::move(*flight));
    are_awaited_ = true;
  });
}

void Collectives::land(const std::function<bool(const Flight&)>& is_due, bool is_used) {
  std::vector<Flight> due;
  {
    const std::scoped_lock lock(mutex_);
    if (std::ranges::none_of(flights_, is_due)) return;
    for (Flight& flight : std::exchange(flights_, {}))
      (is_due(flight) ? due : flights_).push_back(std::move(flight));
    are_awaited_ = !flights_.empty();
  }
  for (const Flight& flight : due) {
    attempt(ledger_, *flight.transfer.op->name, [&] {
      const intercept::Aside aside;
      flight.on_arrival(flight.transfer, is_used || (flight.has_finished && flight.has_finished()));
    });
  }
}

void Collectives::before_use(const intercept::Call& call) {
  // Waiting for a result is no use of it, and neither is taking its shape or a view.
  const std::optional<Skip> skip = call.op().skip;
  const bool only_handles = skip == Skip::kCollective ? !call.op().is(Family::kTransfers)
                                                      : skip == Skip::kFactory || call.op().may_alias;
  if (!need(call.op()) || only_handles) return;
  attempt(ledger_, *call.op().name, [&] {
    const std::vector<at::Tensor> used = intercept::tensors_in(call.values());
    const auto is_used = [&](const at::Tensor& result) {
      return std::ranges::any_of(used, [&](const at::Tensor& each) { return overlap(each, result); });
    };
    // A backend may deliver a result by copying it into place while the program waits.
    const auto is_due = [&](const Flight& flight) {
      const auto is_target = [&](const at::Tensor& result) { return overlap(used.front(), result); };
      const bool delivers = *call.op().name == "aten.copy_" && !flight.is_in_place &&
                            std::ranges::any_of(flight.transfer.received, is_target);
      return !delivers && std::ranges::any_of(flight.transfer.received, is_used);
    };
    land(is_due, /*is_used=*/true);
  });
}

void Collectives::poll() {
  land([](const Flight& flight) { return flight.has_finished && flight.has_finished(); }, /*is_used=*/false);
}

void Collectives::end_step() {
  land([](const Flight& /*flight*/) { return true; }, /*is_used=*/false);
}

}  // namespace freebench
