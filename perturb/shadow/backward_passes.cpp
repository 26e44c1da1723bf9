// Where backward passes begin and end, and what becomes of their gradients.
//
// Note [A gradient is judged when it is handed over]
// DDP, FSDP, ZeRO and Megatron take each gradient away while backward is still running: they copy it into a
// bucket, sum it over the ranks, and free it. So a leaf's gradient is finished when anything but autograd
// first touches it, or else when its backward pass ends. That needs no knowledge of who takes it.
#include "common/lock.h"
#include "intercept/graph.h"
#include "intercept/traverse.h"
#include "perturb/shadow/shadow.h"

namespace freebench::perturb {
namespace {

/// Once a leaf has its gradient, the hooks of its node may take that and go on with other work.
thread_local const at::Tensor* leaf_in_hooks = nullptr;

enum class NodePhase : std::uint8_t { kBeforeGradient, kSetsGradient, kAfterGradient };

/// Of a call within a leaf's node. Hooks on the leaf itself run first, and may make calls like autograd's
/// own.
NodePhase phase_of(const intercept::Call& call, const at::Tensor& leaf) {
  const at::Tensor& gradient = leaf.unsafeGetTensorImpl()->grad();
  const bool has_early_hooks = intercept::has_hooks(leaf);
  const bool adds = call.op().is(Family::kAdds);
  const bool sets = call.op().is(Family::kSetsGradient) &&
                    (gradient.defined() ? adds && call.values()[0].toTensor().is_same(gradient) : !adds);
  if (leaf_in_hooks == &leaf && !(has_early_hooks && sets && adds)) return NodePhase::kAfterGradient;
  if (has_early_hooks ? !sets && gradient.defined() : sets) leaf_in_hooks = &leaf;
  if (sets) return NodePhase::kSetsGradient;
  return gradient.defined() ? NodePhase::kAfterGradient : NodePhase::kBeforeGradient;
}

}  // namespace

const at::Tensor* Shadow::call_begins(const intercept::Call& call) {
  // Backward is over when the thread that built its graph goes on, whatever other threads do meanwhile.
  const std::optional<intercept::RunningNode> node = intercept::running_node();
  if (node) {
    in_backward_ = true;
  } else if (in_backward_ && graph_thread_ == std::this_thread::get_id() && in_backward_.exchange(false)) {
    exclusively([&] { end_backward(); });
  }
  const at::Tensor* leaf = node && node->accumulates ? intercept::accumulating_leaf() : nullptr;
  if (leaf != leaf_in_hooks) leaf_in_hooks = nullptr;
  if (context.substitutes) return nullptr;
  if (const NodePhase phase = leaf != nullptr ? phase_of(call, *leaf) : NodePhase::kAfterGradient;
      phase != NodePhase::kAfterGradient)
    return phase == NodePhase::kSetsGradient ? leaf : nullptr;
  const bool is_autograds_own = node && !node->is_custom && !node->accumulates;
  if (has_gradients_of_leaves_ && !is_autograds_own && call.op().skip != Skip::kView)
    exclusively([&] { hand_over(call, leaf != nullptr); });
  return nullptr;
}

void Shadow::hand_over(const intercept::Call& call, bool is_in_hook) {
  intercept::for_each_operand(call, [&](const Argument& /*argument*/, const at::Tensor& each) {
    const Twin* known = twins.peek(each);
    const TwinRef twin = known != nullptr && !known->of_leaves.empty() ? twins.held(*known) : nullptr;
    if (!twin) return;
    observer->gradient_handed_over(twin, is_in_hook);
    twin->of_leaves.clear();
  });
}

void Shadow::note_gradient(const at::Tensor& leaf, const at::Tensor& gradient) {
  const auto is_its = [&](const LeafGradient& each) {
    return each.leaf._unsafe_get_target() == leaf.unsafeGetTensorImpl();
  };
  // What came before was the work of a hook on the leaf itself.
  if (const TwinRef before = last_gradient_.second.lock();
      before && last_gradient_.first == leaf.unsafeGetTensorImpl())
    std::erase_if(before->of_leaves, is_its);
  const at::Tensor plain = intercept::plain_values(gradient);
  Twin* twin = twins.peek(plain);
  if (twin == nullptr || twin->real_dtype != plain.scalar_type()) return;
  std::erase_if(twin->of_leaves, is_its);
  twin->of_leaves.push_back({intercept::WeakTensor(leaf.getIntrusivePtr()), at::DimVector(plain.sizes()),
                             at::DimVector(plain.strides()), plain.storage_offset()});
  twin->is_handed_over = false;
  last_gradient_ = {leaf.unsafeGetTensorImpl(), twins.held(*twin)};
  has_gradients_of_leaves_ = true;
  observer->gradient_arrived(leaf);
}

void Shadow::call_ends(const intercept::Call& call, const at::Tensor* leaf, bool made_nodes,
                       bool looked_within) {
  if (made_nodes && !intercept::running_node()) {
    graph_thread_ = std::this_thread::get_id();
    is_between_passes_ = false;
    // Not every scaler says when its step is over.
    if (scaler_has_checked_.exchange(false)) exclusively([&] { observer->scaler_updated(); });
  }
  if (leaf != nullptr) exclusively([&] { note_gradient(*leaf, call.values()[0].toTensor()); });
  if (!looked_within) return;
  const auto lock = lock_unblocking_host(mutex_, context.host);
  for (const c10::IValue& result : call.values()) {
    intercept::for_each_tensor(result, [&](const at::Tensor& each) {
      if (Twin* twin = twins.peek(each)) twin->is_internal = false;
    });
  }
}

void Shadow::send(const at::Tensor& tensor) {
  Twin* twin = twins.peek(tensor);
  if (twin == nullptr) return;
  if (!twin->is_gradient && !twin->is_handed_over) {
    // A stack's own traffic, in weights and in finished gradients, is no part of the step's error.
    if (tensor.numel() > 1 && !twin->is_only_cast && !is_between_passes_) observer->values_sent(*twin);
    return observer->escapes(*twin);
  }
  observer->gradient_sent(*twin);
  if (!twin->is_handed_over)
    sent_gradients_.push_back(std::make_shared<Twin>(Twin{.real = twin->real, .state = twin->state}));
}

void Shadow::on_transfer(const intercept::Transfer& transfer, bool is_followed) {
  exclusively([&] {
    for (const at::Tensor& tensor : transfer.sent) {
      if (!is_followed) send(tensor);
    }
    for (const at::Tensor& tensor : transfer.received) {
      if (!is_followed || tensor.nbytes() >= tensor.storage().nbytes()) twins.drop(tensor);
      is_written(tensor);
    }
    if (transfer.sums && in_backward_) observer->gradients_summed_over_ranks();
  });
}

std::function<void()> Shadow::after_unscaling(const intercept::Call& call) {
  scaler_has_checked_ = true;
  std::vector<std::pair<at::Tensor, TwinRef>> kept;
  exclusively([&] {
    intercept::for_each_operand(call, [&](const Argument& argument, const at::Tensor& each) {
      const bool is_gradient =
          &argument == call.op().arguments.data() && keeps_gradients && !intercept::skip_reason(each);
      const TwinRef twin = is_gradient ? twins.find(each) : nullptr;
      twin ? void(kept.emplace_back(each, twin)) : bypass(argument, each, /*escapes=*/false);
    });
  });
  return [this, kept = std::move(kept), found = call.values()[1].toTensor(),
          inverse_scale = call.values()[2].toTensor()] {
    exclusively([&] {
      for (const auto& [gradient, twin] : kept) {
        const at::Tensor wide = twin->view_for(gradient);
        wide.mul_(inverse_scale.to(wide.device()).reshape({}));
        twins.seal(*twin, gradient);
        ++twin->refreshes;
      }
      observer->scaler_checked(found.gt(0).logical_and(inverse_scale.lt(1)));
    });
  };
}

void Shadow::end_backward() {
  turn_to(nullptr);
  std::vector<TwinRef> gradients = std::exchange(sent_gradients_, {});
  for (const std::weak_ptr<Twin>& each : std::exchange(made_in_backward, {})) {
    const TwinRef twin = each.lock();
    if (!twin || !std::exchange(twin->is_gradient, false)) continue;
    if (!twin->real.expired()) gradients.push_back(twin);
  }
  if (packed_values.has_lost_some()) observer->on_gap(Gap::kLevelsLost);
  observer->gradients_done(gradients);
  for (const TwinRef& twin : gradients) twin->of_leaves.clear();
  has_gradients_of_leaves_ = false;
  is_between_passes_ = true;
  if (context.substitutes || keeps_gradients) return;
  for (const TwinRef& twin : gradients) twins.park(*twin);
  samples.backward_ended();
}

}  // namespace freebench::perturb
