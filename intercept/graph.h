// What autograd is doing on this thread.
#pragma once

#include <cstdint>
#include <optional>

namespace freebench::intercept {

/// Autograd numbers the nodes that each thread makes, in order. That ties backward work to its forward call.
struct NodeNumber {
  std::uint64_t thread = 0;
  std::uint64_t sequence = 0;
};

struct RunningNode {
  NodeNumber number;
  bool is_custom;  ///< the backward of a torch.autograd.Function
};

/// Nothing outside a backward pass.
std::optional<RunningNode> running_node();

/// The number that this thread's next node will get.
NodeNumber next_node();

}  // namespace freebench::intercept
