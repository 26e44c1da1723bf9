#include "intercept/collectives.h"

#include <algorithm>

#include "intercept/internal_ops_guard.h"
#include "intercept/tensors.h"
#include "intercept/traverse.h"

namespace freebench::intercept {
namespace {

/// Several transfers may be under way in different parts of one buffer.
bool overlap(const at::Tensor& a, const at::Tensor& b) {
  if (storage_of(a) != storage_of(b) || skip_reason(a) || skip_reason(b)) return false;
  const auto begin = [](const at::Tensor& each) { return each.storage_offset() * each.element_size(); };
  const auto end = [&](const at::Tensor& each) {
    return begin(each) + (extent_of(each) * each.element_size());
  };
  return begin(a) < end(b) && begin(b) < end(a);
}

}  // namespace

Interest Collectives::interest_in(const Operator& op) {
  return op.skip == Skip::kCollective ? Interest::kCall : Interest::kNone;
}

void Collectives::proceed(Call& call) {
  if (!call.op().is(Family::kTransfers)) return call.proceed(this);
  std::optional<PendingTransfer> pending;
  attempt(counter_, *call.op().name, [&] {
    constexpr std::size_t kMostPending = 256;  // for a program that neither uses its results nor ends a step
    if (const std::scoped_lock lock(mutex_); pending_.size() >= kMostPending)
      pending_.front().has_finished = nullptr;
    complete([](const PendingTransfer& each) { return !each.has_finished; }, /*is_used=*/false);
    const InternalOpsGuard internal;
    Transfer transfer(call);
    if (OnArrival on_arrival = on_departure_(transfer))
      pending.emplace(PendingTransfer{.transfer = std::move(transfer), .on_arrival = std::move(on_arrival)});
  });
  call.proceed();
  if (!pending) return;
  attempt(counter_, *call.op().name, [&] {
    pending->has_finished = completion_of(call);
    Transfer& transfer = pending->transfer;
    pending->is_in_place = !transfer.sent.empty() && !transfer.received.empty() &&
                           transfer.sent[0].is_same(transfer.received[0]);
    transfer.sent.clear();
    const std::scoped_lock lock(mutex_);
    pending_.push_back(std::move(*pending));
    are_awaited_ = true;
  });
}

void Collectives::complete(const std::function<bool(const PendingTransfer&)>& is_due, bool is_used) {
  std::vector<PendingTransfer> due;
  {
    const std::scoped_lock lock(mutex_);
    if (std::ranges::none_of(pending_, is_due)) return;
    for (PendingTransfer& pending : std::exchange(pending_, {}))
      (is_due(pending) ? due : pending_).push_back(std::move(pending));
    are_awaited_ = !pending_.empty();
  }
  for (const PendingTransfer& pending : due) {
    attempt(counter_, *pending.transfer.op->name, [&] {
      const InternalOpsGuard internal;
      pending.on_arrival(pending.transfer, is_used || (pending.has_finished && pending.has_finished()));
    });
  }
}

void Collectives::before_use(const Call& call) {
  // Waiting for a result is no use of it, and neither is taking its shape or a view.
  const std::optional<Skip> skip = call.op().skip;
  const bool only_handles = skip == Skip::kCollective ? !call.op().is(Family::kTransfers)
                                                      : skip == Skip::kFactory || call.op().may_alias;
  if (!need(call.op()) || only_handles) return;
  attempt(counter_, *call.op().name, [&] {
    const std::vector<at::Tensor> used = tensors_in(call.values());
    const auto is_used = [&](const at::Tensor& result) {
      return std::ranges::any_of(used, [&](const at::Tensor& each) { return overlap(each, result); });
    };

    const auto is_due = [&](const PendingTransfer& pending) {
      const auto is_target = [&](const at::Tensor& result) { return overlap(used.front(), result); };
      const bool delivers = call.op().is(Family::kDelivers) && !pending.is_in_place &&
                            std::ranges::any_of(pending.transfer.received, is_target);
      return !delivers && std::ranges::any_of(pending.transfer.received, is_used);
    };
    complete(is_due, /*is_used=*/true);
  });
}

void Collectives::before_use(std::span<const at::Tensor> used) {
  const auto is_used = [&](const at::Tensor& result) {
    return std::ranges::any_of(used, [&](const at::Tensor& each) { return overlap(each, result); });
  };
  complete(
      [&](const PendingTransfer& pending) { return std::ranges::any_of(pending.transfer.received, is_used); },
      /*is_used=*/true);
}

void Collectives::poll() {
  complete([](const PendingTransfer& pending) { return pending.has_finished && pending.has_finished(); },
           /*is_used=*/false);
}

void Collectives::end_step() {
  complete([](const PendingTransfer& /*pending*/) { return true; }, /*is_used=*/false);
}

}  // namespace freebench::intercept
