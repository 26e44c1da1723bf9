#include "handlers/nan_catcher/nan_catcher.h"

#include <ATen/ops/view_as_real.h>
#include <c10/core/GradMode.h>

#include "common/lock.h"
#include "compare/precision.h"
#include "intercept/internal_ops_guard.h"
#include "intercept/operator_cache.h"

namespace freebench::handlers {

at::Tensor scannable(const at::Tensor& tensor, std::optional<Skip>& why_not) {
  if (!tensor.is_complex() && (!tensor.is_floating_point() || tensor.scalar_type() == at::kFloat4_e2m1fn_x2))
    return {};
  const std::optional<Skip> skip = intercept::skip_reason(tensor);
  if (!skip || skip == Skip::kFloat8) return tensor.numel() > 0 ? tensor : at::Tensor();
  if (skip == Skip::kComplex || (skip == Skip::kLayout && tensor.is_sparse())) {
    const intercept::InternalOpsGuard internal;
    const at::Tensor own = tensor.tensor_data();
    return scannable(own.is_sparse() ? own._values() : at::view_as_real(own.is_conj() ? own.conj() : own),
                     why_not);
  }
  why_not = skip;
  return {};
}

intercept::Interest NanCatcher::interest_in(const Operator& op) {
  using intercept::Interest;
  if (op.is(Family::kReads) || op.is(Family::kScalerChecks) || op.is(Family::kScalerUpdates))
    return Interest::kCall;
  if (op.skip == Skip::kView) return c10::GradMode::is_enabled() ? Interest::kNodes : Interest::kNone;
  return only_keeps_books(op) ? Interest::kNone : Interest::kCall;
}

void NanCatcher::measure(ScanLog::Event& event, const at::Tensor& tensor, rules::ScannedTensor scanned) {
  scanned.precision = &compare::format_of(tensor.scalar_type());
  scanned.covers_storage =
      tensor.is_non_overlapping_and_dense() && tensor.nbytes() >= tensor.storage().nbytes();
  if (!scanned.values && !tensor.is_cpu()) {
    const intercept::InternalOpsGuard internal;
    event.late.emplace_back(event.call.tensors.size(), device_.add(tensor));
  } else if (!scanned.values) {
    std::optional<intercept::InternalOpsGuard> internal;
    if (!compare::has_extremes_kernel(tensor)) internal.emplace();
    scanned.values = compare::extremes(tensor);
  }
  if (!scanned.values || rules::finiteness_of(*scanned.values) != rules::Finiteness::kFinite)
    scanned.shape = tensor.sizes().vec();
  event.call.tensors.push_back(std::move(scanned));
}

void NanCatcher::add_reach(const std::vector<std::shared_ptr<rules::StorageState>>& storages,
                           rules::Reach what) {
  ScanLog::Event event{.call = {.label = {.step = context_.locator.step()}, .batch = batch_}};
  for (const auto& each : storages) {
    if (log_.is_behind() || each->origin) event.call.tensors.push_back({.storage = each, .reaches = what});
  }
  if (!event.call.tensors.empty()) log_.add(std::move(event));
}

void NanCatcher::backward_ended() {
  std::vector<std::shared_ptr<rules::StorageState>> gradients;
  for (const c10::StorageImpl* address : std::exchange(made_in_backward_, {})) {
    ScannedStorages::Entry* entry = storages_.find(address);
    if (entry != nullptr && entry->is_gradient) gradients.push_back(entry->state);
  }
  add_reach(gradients, rules::Reach::kGradient);
  log_.then([this] { log_.origins.backward_ran(); });
  has_backward_ = awaits_update_ = awaits_weights_ = true;
  batch_place_ = nullptr;
}

void NanCatcher::scan_as_inputs(std::span<const at::Tensor> tensors, const Operator& op, rules::Reach what) {
  ScanLog::Event event{
      .call = {.label = {.op = op.name, .step = context_.locator.step(), .layer = kScanLayer}, .op = &op}};
  event.call.label.place = context_.locator.here();
  const std::scoped_lock lock(mutex_);
  for (const at::Tensor& given : tensors) {
    std::optional<Skip> unread;
    const at::Tensor tensor = scannable(given, unread);
    if (!tensor.defined()) continue;
    const ScannedStorages::Entry& entry = storages_[tensor];
    const bool is_received = entry.source == rules::NanSource::kOtherRank;
    measure(event, tensor,
            {.storage = entry.state,
             .source = is_received ? entry.source : rules::NanSource::kUnscanned,
             .reaches = what});
  }
  log_.add(std::move(event));
}

void NanCatcher::backward_begins(const at::Tensor& loss) {
  static const Operator op = intercept::named_operator("aten.backward");
  // Whatever way it took, a loss that is not finite is never missed.
  scan_as_inputs({&loss, 1}, op, rules::Reach::kLoss);
}

void NanCatcher::forget(std::span<const at::Tensor> tensors) {
  const auto lock = lock_unblocking_host(mutex_, *context_.host);
  for (const at::Tensor& each : tensors) {
    if (!intercept::skip_reason(each)) storages_[each].state = std::make_shared<rules::StorageState>();
  }
}

void NanCatcher::lose_track() {
  const auto lock = lock_unblocking_host(mutex_, *context_.host);
  storages_.lose_track();
}

void NanCatcher::look_for_discards() {
  if (const std::scoped_lock lock(mutex_); !log_.is_behind() && !log_.origins.asks_for_discards()) return;
  const std::vector<at::Tensor> leaves = context_.leaves.alive();
  std::vector<std::shared_ptr<rules::StorageState>> states;
  const std::scoped_lock lock(mutex_);
  for (const at::Tensor& leaf : leaves) {
    const at::Tensor& gradient = leaf.unsafeGetTensorImpl()->grad();
    if (gradient.defined()) states.push_back(gradient.has_storage() ? storages_[gradient].state : nullptr);
  }
  log_.then([&origins = log_.origins, states = std::move(states), has_leaves = !leaves.empty()] {
    origins.were_discarded(
        has_leaves && std::ranges::all_of(states, [](const auto& each) { return each && !each->origin; }));
  });
}

void NanCatcher::before_update(bool is_of_weights) {
  if (is_of_weights) look_for_discards();
  static const Operator op = intercept::named_operator("c10d.collective");
  std::vector<at::Tensor> received;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& each : std::exchange(received_, {})) {
      if (auto alive = each.lock()) received.emplace_back(std::move(alive));
    }
  }
  if (!received.empty()) scan_as_inputs(received, op, rules::Reach::kGradient);
  const intercept::InternalOpsGuard internal;
  const std::scoped_lock lock(mutex_);
  device_.send();
  log_.catch_up(/*waits=*/true);
}

void NanCatcher::stop_if_caught() {
  if (!context_.options.stop_on_nan) return;
  std::unique_lock lock(mutex_);
  const std::string reason = log_.reason_to_stop();
  lock.unlock();
  if (!reason.empty()) context_.host->stop(reason);
}

void NanCatcher::end_step(bool is_checked, bool waits) {
  const intercept::InternalOpsGuard internal;
  look_for_discards();
  std::shared_ptr<Batch> batch;  // its tensors may need Python's lock to go
  std::unique_lock lock(mutex_);
  if (!made_in_backward_.empty()) backward_ended();
  if (!std::exchange(has_backward_, false)) {
    storages_.clean();
    std::vector<std::shared_ptr<rules::StorageState>> kept;
    for (const auto& [address, entry] : storages_.entries()) {
      if (storages_.is_known(entry)) kept.push_back(entry.state);
    }
    add_reach(kept, rules::Reach::kOutput);
  }
  log_.end_step(context_.locator.step(), is_checked);
  device_.send();
  log_.catch_up(waits);
  std::ranges::fill(counts_, std::array<std::int64_t, 2>{});
  received_.clear();
  batch.swap(batch_);
  batch_place_ = nullptr;
  awaits_update_ = awaits_weights_ = false;
  const ScanLog::Work work = log_.take_work();
  lock.unlock();
  for (const auto& each : work) attempt(context_.report, "catch_nan", each);
}

}  // namespace freebench::handlers
