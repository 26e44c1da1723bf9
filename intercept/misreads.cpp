#include "intercept/misreads.h"

#include <cmath>
#include <map>
#include <mutex>

#include "intercept/tensors.h"

namespace freebench::intercept {
namespace {

using Signature = std::pair<const Operator*, std::string>;

std::mutex verdicts_mutex;
std::map<Signature, bool> misreads_by_signature;

/// Nothing if the call has let go of its tensors.
std::optional<Signature> signature_of(const Replay& replay, at::ScalarType wide) {
  Signature signature{&replay.op(), {static_cast<char>(wide)}};
  for (const Operand& each : replay.operands()) {
    if (!each.tensor.defined()) return std::nullopt;
    signature.second += static_cast<char>(each.tensor.scalar_type());
  }
  return signature;
}

/// Whether most of one lies along the other. Nothing if the first has no direction.
std::optional<bool> are_related(const at::Tensor& first, const at::Tensor& second) {
  const auto direction_of = [](const at::Tensor& each) {
    const at::Tensor scaled = each.flatten().div(each.abs().max()).to(at::kFloat);
    return scaled.div(scaled.norm());
  };
  const at::Tensor direction = direction_of(first);
  if (!std::isfinite(direction.sum().item<double>())) return std::nullopt;
  return direction.dot(direction_of(second).to(direction.device(), at::kFloat)).item<double>() >
         std::sqrt(0.5);
}

at::Tensor with_other_last_bit(const Operand& operand) {
  const at::Tensor& tensor = operand.tensor;
  if (!is_floating(tensor) || tensor.itemsize() == 1) return tensor;
  const at::ScalarType wide_bits = tensor.itemsize() == 4 ? at::kInt : at::kLong;
  const at::Tensor copy = tensor.clone();
  copy.view(tensor.itemsize() == 2 ? at::kShort : wide_bits)
      .bitwise_xor_(tensor.ne(0).logical_and_(tensor.isfinite()));
  return copy;
}

}  // namespace

void require_no_misreads(const Replay& replay, at::ScalarType wide) {
  const std::optional<Signature> signature = signature_of(replay, wide);
  if (!signature) return;
  const std::scoped_lock lock(verdicts_mutex);
  const auto known = misreads_by_signature.find(*signature);
  if (known != misreads_by_signature.end() && known->second) throw Skipped{Skip::kNoKernel};
}

void look_for_misreads(const Replay& replay, const at::Tensor& real, const at::Tensor& wide,
                       at::ScalarType wide_dtype) {
  const std::optional<Signature> signature = signature_of(replay, wide_dtype);
  const bool are_comparable = real.defined() && wide.defined() && real.sizes() == wide.sizes() &&
                              real.numel() > 1 && real.is_floating_point() && real.itemsize() > 1 &&
                              wide.itemsize() > real.itemsize();
  if (!signature || !are_comparable || replay.op().writes) return;
  if (const std::scoped_lock lock(verdicts_mutex); misreads_by_signature.contains(*signature)) return;
  const std::optional<bool> agree = are_related(real, wide);
  if (!agree) return;
  bool misreads = false;
  if (!*agree) {
    std::vector<at::Tensor> moved;
    std::ranges::transform(replay.operands(), std::back_inserter(moved), with_other_last_bit);
    const at::Tensor again = replay.run(moved, {}).at(0);
    misreads = again.sizes() == real.sizes() && are_related(real, again).value_or(false);
  }
  const std::scoped_lock lock(verdicts_mutex);
  misreads_by_signature.emplace(*signature, misreads);
  if (misreads) throw Skipped{Skip::kNoKernel};
}

}  // namespace freebench::intercept
