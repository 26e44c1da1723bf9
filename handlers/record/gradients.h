// Reads the gradients that enter and leave a stretch of autograd's graph. It only hooks nodes that are there:
// a node of its own would change the order in which gradients are summed, and forbid writing the results in
// place.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "common/attempt.h"

namespace freebench::record {

/// Where a tensor stood in the graph when a call was given it.
struct Source {
  explicit Source(const at::Tensor& given);

  at::Tensor tensor;
  const void* node = nullptr;  // null for a leaf
  std::uint32_t output = 0;
  std::uint32_t version = 0;
};

/// Its functions run within an InternalOpsGuard. It must hold no tensor that has a graph, for the graph will
/// own it.
class Reader {
 public:
  virtual ~Reader() = default;
  virtual void of_result(std::size_t index, const at::Tensor& gradient) = 0;
  virtual void of_source(std::size_t index, const at::Tensor& gradient) = 0;
  /// After each backward pass that has brought any.
  virtual void finish() = 0;
};

/// Safe to use from several threads; call it within an InternalOpsGuard.
class Gradients {
 public:
  class Tapping;

  explicit Gradients(SkipCounter& counter) : counter_(counter) {}

  /// For a call that made the nodes from `first_node` on. A source's gradient is what this call adds to it.
  /// Null if the call made none.
  std::shared_ptr<Tapping> tap(std::span<const Source> sources, std::span<const at::Tensor> results,
                               std::uint64_t first_node, std::shared_ptr<Reader> reader);
  /// For the whole gradients of some tensors, which count as results.
  void tap(std::span<const at::Tensor> tensors, std::shared_ptr<Reader> reader);
  static void cancel(const std::weak_ptr<Tapping>& tapping);

  /// Finishes the readers that have had only some of their gradients. With `disarm`, none is called again.
  void flush(bool disarm);

 private:
  std::shared_ptr<Tapping> make(std::shared_ptr<Reader> reader);

  SkipCounter& counter_;
  std::mutex mutex_;
  std::vector<std::weak_ptr<Tapping>> tappings_;
  std::size_t next_cleaning_ = 1024;
  std::vector<std::function<void()>> unhookings_;  // for leaves, whose nodes may outlast every graph
};

}  // namespace freebench::record
