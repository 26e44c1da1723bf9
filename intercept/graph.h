// What autograd is doing on this thread.
#pragma once

#include <cstdint>
#include <optional>

namespace at {
class Tensor;
}

namespace freebench::intercept {

/// Autograd numbers the nodes that each thread makes, in order. That ties backward work to its forward call.
struct NodeNumber {
  std::uint64_t thread = 0;
  std::uint64_t sequence = 0;
};

struct RunningNode {
  NodeNumber number;
  bool is_custom;    ///< the backward of a torch.autograd.Function
  bool accumulates;  ///< it gives a leaf its gradient, and runs the hooks of that
};

/// Nothing outside a backward pass.
std::optional<RunningNode> running_node();

/// Null unless the running node accumulates. It lasts as long as that node runs.
const at::Tensor* accumulating_leaf();

/// Whether any are registered on the tensor itself.
bool has_hooks(const at::Tensor& leaf);

/// The number that this thread's next node will get.
NodeNumber next_node();

}  // namespace freebench::intercept
