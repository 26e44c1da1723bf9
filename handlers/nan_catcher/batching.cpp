// Which of the program's tensors are the step's batch.
#include "handlers/nan_catcher/nan_catcher.h"
#include "intercept/traverse.h"

namespace freebench::handlers {

bool NanCatcher::has_open_batch() {
  const std::scoped_lock lock(mutex_);
  return batch_place_ != nullptr && made_in_backward_.empty();
}

void NanCatcher::add_to_batch(intercept::Call& call, const Place& place, at::Device device) {
  std::unique_lock lock(mutex_);
  if (!made_in_backward_.empty() && !intercept::is_joined_thread()) backward_ended();
  std::shared_ptr<Batch> batch = batch_;
  const bool begins = batch_place_ == nullptr ||
                      (place.is_in_module && (batch_place_ == &place || !batch_place_->is_in_module));
  lock.unlock();
  if (begins) {
    batch = std::make_shared<Batch>(device);
    std::vector<at::Tensor> inputs;
    context_.host->for_each_input([&](const std::string& name, const at::Tensor& tensor) {
      batch->add(name, tensor);
      if (!intercept::skip_reason(tensor)) inputs.push_back(tensor);
    });
    std::shared_ptr<Batch> before = batch;
    lock.lock();
    before.swap(batch_);
    batch_place_ = &place;
    std::vector<std::shared_ptr<rules::StorageState>> states;
    states.reserve(inputs.size());
    for (const at::Tensor& each : inputs) states.push_back(storages_[each].state);
    add_reach(states, rules::Reach::kModelInput);
    lock.unlock();
  }
  const Operator& op = call.op();
  if (place.is_in_module && !op.is(Family::kLosses)) return;
  intercept::for_each_operand(call, [&](const Argument& argument, const at::Tensor& tensor) {
    if (!tensor.requires_grad() && tensor.dim() > 0) batch->add(*op.name + '.' + argument.name, tensor);
  });
}

}  // namespace freebench::handlers
