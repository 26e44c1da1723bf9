#include "grad/saver.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "grad/taps.h"
#include "intercept/capture.h"
#include "intercept/internal_ops_guard.h"
#include "intercept/tensors.h"
#include "intercept/traverse.h"
#include "perturb/altered_call.h"

namespace freebench::grad {

struct Saver::Held {
  Held(SavedCall saved, std::size_t results) : call(std::move(saved)), result_count(results) {}

  std::mutex mutex;
  SavedCall call;
  std::size_t result_count;
  std::vector<at::Device> homes;  // of the operands, if they wait on the host
};

/// One node's share of a saved call. The node owns it.
struct Saver::Trigger {
  std::mutex mutex;
  Saver* saver = nullptr;
  std::shared_ptr<Held> held;  // null once disarmed, and then `saver` may be gone
  std::vector<Tap> taps;
  bool fired = false;
};

class Saver::Hook final : public torch::autograd::FunctionPreHook {
 public:
  explicit Hook(std::shared_ptr<Trigger> trigger) : trigger_(std::move(trigger)) {}

  torch::autograd::variable_list operator()(const torch::autograd::variable_list& gradients) override {
    const std::scoped_lock lock(trigger_->mutex);
    if (trigger_->held) trigger_->saver->arrive(*trigger_, gradients);
    return gradients;
  }
  /// Compiled autograd refuses a hook without this, and does not call the hook.
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& /*args*/) const override {}

 private:
  std::shared_ptr<Trigger> trigger_;
};

Saver::Saver(SkipCounter& counter, bool on_host, OnBackward on_backward)
    : counter_(counter), on_host_(on_host), on_backward_(std::move(on_backward)) {}

bool Saver::save(Label label, const intercept::Replay& replay, std::span<const at::Tensor> results,
                 std::uint64_t first_node) {
  auto taps = taps_of(results, first_node);
  if (taps.empty()) return false;
  has_saved_ = true;

  label.stage = Stage::kBackward;
  const auto held = std::make_shared<Held>(
      SavedCall{std::move(label), replay, perturb::precision_of_call(replay, results)}, results.size());
  for (intercept::Operand& operand : held->call.replay.operands()) {
    operand.tensor = operand.tensor.tensor_data();  // without its graph, which will own us
    if (!on_host_) continue;
    held->homes.push_back(operand.tensor.device());
    operand.tensor = operand.tensor.cpu();
  }
  const std::scoped_lock lock(mutex_);
  for (const intercept::Operand& operand : held->call.replay.operands()) {
    readers_.emplace(intercept::storage_of(operand.tensor), held);
  }
  for (auto& [node, node_taps] : taps) {
    const auto trigger = std::make_shared<Trigger>();
    trigger->saver = this;
    trigger->held = held;
    trigger->taps = std::move(node_taps);
    triggers_.push_back(trigger);
    node->add_pre_hook(std::make_unique<Hook>(trigger));
  }
  if (triggers_.size() >= next_cleaning_) forget_the_dead();
  return true;
}

void Saver::forget_the_dead() {
  std::erase_if(triggers_, [](const auto& trigger) { return trigger.expired(); });
  std::erase_if(readers_, [](const auto& reader) { return reader.second.expired(); });
  next_cleaning_ = (2 * triggers_.size()) + 1024;
}

void Saver::arrive(Trigger& trigger, std::span<const at::Tensor> gradients) {
  const std::shared_ptr<Held> held = trigger.held;
  trigger.fired = true;
  if (!torch::autograd::get_current_graph_task_keep_graph()) trigger.held.reset();
  attempt(counter_, *held->call.label.op, [&] {
    if (intercept::is_capturing()) throw Skipped{Skip::kCaptured};
    const intercept::InternalOpsGuard internal;
    std::vector<at::Tensor> cotangents(held->result_count);
    for (const Tap& tap : trigger.taps) cotangents[tap.result] = tap.cotangent(gradients);
    if (std::ranges::none_of(cotangents, &at::Tensor::defined)) throw Skipped{Skip::kNoBackward};

    std::unique_lock lock(held->mutex);
    SavedCall call = held->call;
    lock.unlock();
    for (std::size_t i = 0; i < call.replay.operands().size(); ++i) {
      at::Tensor& tensor = call.replay.operands()[i].tensor;
      if (const std::optional<Skip> reason = intercept::skip_reason(tensor)) throw Skipped{*reason};
      if (on_host_) tensor = tensor.to(held->homes[i]);
    }
    on_backward_(call, cotangents);
  });
}

void Saver::before_write(const intercept::Call& call) {
  if (!has_saved_) return;
  const intercept::InternalOpsGuard internal;
  std::vector<std::pair<const c10::StorageImpl*, std::shared_ptr<Held>>> threatened;
  intercept::for_each_operand(call, [&](const Argument& argument, const at::Tensor& tensor) {
    if (argument.use == Argument::Use::kRead) return;
    const std::scoped_lock lock(mutex_);
    const auto [first, last] = readers_.equal_range(intercept::storage_of(tensor));
    for (auto reader = first; reader != last; ++reader)
      threatened.emplace_back(reader->first, reader->second.lock());
    readers_.erase(first, last);
  });
  for (const auto& [storage, held] : threatened) {
    if (!held) continue;
    const std::scoped_lock lock(held->mutex);
    for (intercept::Operand& operand : held->call.replay.operands()) {
      if (intercept::storage_of(operand.tensor) == storage && !intercept::skip_reason(operand.tensor)) {
        operand.tensor = intercept::copy_of(operand.tensor);
      }
    }
  }
}

void Saver::end_step() {
  std::vector<std::weak_ptr<Trigger>> triggers;
  {
    const std::scoped_lock lock(mutex_);
    triggers.swap(triggers_);
    readers_.clear();
    has_saved_ = false;
  }
  for (const std::weak_ptr<Trigger>& weak : triggers) {
    const std::shared_ptr<Trigger> trigger = weak.lock();
    if (!trigger) continue;
    const std::scoped_lock lock(trigger->mutex);
    if (!trigger->fired) counter_.skipped(Skip::kNoBackward);
    trigger->held.reset();
  }
}

}  // namespace freebench::grad
