#include "grad/forward_tape.h"

#include "compare/checksums.h"
#include "compare/precision.h"
#include "intercept/tensors.h"

namespace freebench::grad {

at::Tensor ForwardTape::View::of(std::span<const at::Tensor> buffers) const {
  return intercept::plain_view(buffers[buffer], sizes, strides, offset);
}

ForwardTape::View ForwardTape::add_buffer(const at::Tensor& tensor, at::Tensor values) {
  known_.insert_or_assign(intercept::storage_of(tensor),
                          Known{start_.size(), tensor.storage().getWeakStorageImpl(), tensor.scalar_type()});
  start_.push_back(std::move(values));
  lengths_.push_back(static_cast<std::int64_t>(tensor.storage().nbytes() / tensor.itemsize()));
  bytes_ += 3 * lengths_.back() * static_cast<std::int64_t>(sizeof(double));  // three runs are held at once
  if (!shadow_.twins.has_room_for(bytes_, tensor.device())) {
    is_whole = false;
    throw Skipped{Skip::kMemoryLimit};
  }
  return view_of(tensor);
}

ForwardTape::View ForwardTape::view_of(const at::Tensor& tensor) {
  if (const auto found = known_.find(intercept::storage_of(tensor)); found != known_.end()) {
    is_whole = is_whole && found->second.dtype == tensor.scalar_type();
    return {found->second.buffer, at::DimVector(tensor.sizes()), at::DimVector(tensor.strides()),
            tensor.storage_offset()};
  }
  is_whole = is_whole && !shadow_.empty_tensors.was_filled_unseen(tensor);
  const at::Tensor flat = compare::flat_view(tensor.storage(), tensor.scalar_type());
  const perturb::TwinRef twin = shadow_.twins.find(flat);
  return add_buffer(tensor,
                    (twin ? twin->values : flat).to(at::kDouble, /*non_blocking=*/false, /*copy=*/true));
}

void ForwardTape::will_run(const intercept::Replay& replay) {
  Kernel kernel{.replay = replay};
  is_whole = is_whole && replay.rows() == nullptr;
  for (intercept::Operand& operand : kernel.replay.operands()) {
    at::Tensor& tensor = operand.tensor;
    if (intercept::is_floating(tensor) && operand.argument->use != Argument::Use::kOut) {
      precision = coarser(precision, compare::find_precision(tensor.scalar_type()));
      kernel.operands.emplace_back(view_of(std::exchange(tensor, {})));
      continue;
    }
    // Indices and masks stay as the wide backward will have them.
    const perturb::TwinRef twin = tensor.is_floating_point() ? nullptr : shadow_.twins.find(tensor);
    if (!tensor.unsafeGetTensorImpl()->is_wrapped_number())
      tensor = intercept::copy_of(twin ? twin->view_for(tensor) : tensor);
    kernel.operands.emplace_back();
  }
  begun_.insert_or_assign(&replay, std::move(kernel));
}

void ForwardTape::ran(const intercept::Replay& replay, std::span<const at::Tensor> results) {
  if (!begun_.contains(&replay)) will_run(replay);  // a custom operator, within whose call the tape began
  Kernel kernel = std::move(begun_.extract(&replay).mapped());
  std::vector<at::Tensor> own;
  for (intercept::Operand& operand : kernel.replay.operands()) own.push_back(operand.tensor);
  kernel.replay = replay;  // it now knows what was drawn
  for (std::size_t i = 0; i < own.size(); ++i) kernel.replay.operands()[i].tensor = own[i];

  const Operator& op = replay.op();
  const auto is_integer = [](const at::Tensor& each) {
    return each.defined() && c10::isIntegralType(each.scalar_type(), /*includeBool=*/false);
  };
  has_steps = has_steps || op.is(Family::kRounds) ||
              (op.is(Family::kCasts) && std::ranges::any_of(results, is_integer));
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (!results[i].defined() || !results[i].is_floating_point()) continue;
    const bool is_known = known_.contains(intercept::storage_of(results[i]));
    kernel.results.emplace_back(i, is_known ? view_of(results[i]) : add_buffer(results[i], {}));
  }
  if (!kernel.results.empty()) kernels_.push_back(std::move(kernel));
}

namespace {

at::Tensor safe_to_use(const intercept::Operand& operand) {
  if (!operand.is_written()) return operand.tensor;
  return operand.tensor.is_floating_point() ? operand.tensor.to(at::kDouble, false, /*copy=*/true)
                                            : intercept::copy_of(operand.tensor);
}

}  // namespace

std::vector<at::Tensor> ForwardTape::run(std::vector<at::Tensor> start) const {
  std::vector<at::Tensor> buffers = std::move(start);
  std::vector<bool> is_own(buffers.size());
  const auto to_write = [&](const View& view, const at::Tensor& like) {
    at::Tensor& buffer = buffers[view.buffer];
    if (!is_own[view.buffer])
      buffer = buffer.defined() ? buffer.clone() : like.new_zeros({lengths_[view.buffer]}, at::kDouble);
    is_own[view.buffer] = true;
    return view.of(buffers);
  };
  for (const Kernel& kernel : kernels_) {
    const auto operands = kernel.replay.operands();
    for (std::size_t i = 0; i < operands.size(); ++i) {
      if (const std::optional<View>& view = kernel.operands[i]; view && operands[i].is_written())
        to_write(*view, {});
    }
    std::vector<at::Tensor> tensors;
    for (const std::optional<View>& view : kernel.operands) {
      const intercept::Operand& operand = operands[tensors.size()];
      tensors.push_back(view ? view->of(buffers) : safe_to_use(operand));
    }
    const std::vector<at::Tensor> results = kernel.replay.run(tensors, {.widen_to = at::kDouble});
    for (const auto& [index, view] : kernel.results) {
      const at::Tensor& result = results.at(index);
      if (!result.defined() || result.sizes() != at::IntArrayRef(view.sizes))
        throw Skipped{Skip::kOtherShape};
      const at::Tensor target = to_write(view, result);
      if (!result.is_alias_of(target)) intercept::overwrite(target, result);
    }
  }
  return buffers;
}

}  // namespace freebench::grad
