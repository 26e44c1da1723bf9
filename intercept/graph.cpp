#include "intercept/graph.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <string_view>
#include <typeinfo>

namespace freebench::intercept {

std::optional<RunningNode> running_node() {
  const auto owner = torch::autograd::get_current_node();
  if (!owner) return std::nullopt;
  const torch::autograd::Node& node = *owner;
  thread_local std::pair<const std::type_info*, bool> last;  // most nodes make several calls
  if (std::exchange(last.first, &typeid(node)) != &typeid(node)) {
    const std::string_view type = typeid(node).name();
    last.second =
        type.find("PyNode") != std::string_view::npos || type.find("CppNode") != std::string_view::npos;
  }
  return RunningNode{.number = {.thread = node.thread_id(), .sequence = node.sequence_nr()},
                     .is_custom = last.second,
                     .accumulates = node.sequence_nr() == UINT64_MAX};
}

const at::Tensor* accumulating_leaf() {
  const auto owner = torch::autograd::get_current_node();
  if (!owner || owner->sequence_nr() != UINT64_MAX) return nullptr;
  const auto* node = dynamic_cast<const torch::autograd::AccumulateGrad*>(owner.get());
  return node != nullptr ? &node->variable : nullptr;
}

bool has_hooks(const at::Tensor& leaf) { return !torch::autograd::impl::hooks(leaf).empty(); }

NodeNumber next_node() {
  return {.thread = at::RecordFunction::currentThreadId(), .sequence = at::sequence_number::peek()};
}

}  // namespace freebench::intercept
