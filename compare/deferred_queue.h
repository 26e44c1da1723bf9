// Work that needs measurements. See Note [One read per step].
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <vector>

#include "common/attempt.h"
#include "compare/chunks.h"
#include "compare/readout.h"

namespace freebench::compare {

/// Runs work at once or, in a step that defers, in order when the step ends. Use it within an
/// InternalOpsGuard.
class DeferredQueue {
 public:
  explicit DeferredQueue(SkipCounter& counter) : counter_(counter) {}

  [[nodiscard]] bool defers() const { return defers_; }
  /// Whether it does, or may have begun to by the end of a call that another thread is making.
  [[nodiscard]] bool may_defer() const { return has_device_; }
  /// Null unless it defers.
  Readout* readout() { return defers_ ? &readout_ : nullptr; }

  /// Says that something is being measured there.
  void note(at::Device device) {
    if (device.is_cpu()) return;
    has_device_ = true;
    readout_.note_stream(device);
  }
  /// Before tensors are looked at that may come from any stream.
  void join_streams() { readout_.join_streams(); }

  /// If `work` is put off and then throws, that counts as a failure of `op`, which must outlast it.
  template <class Work>
  void then(const std::string& op, Work&& work) {
    if (defers_) {
      enqueue(op, std::forward<Work>(work));
    } else {
      work();
    }
  }

  /// Reads the devices, and so frees what measuring holds there.
  void release_memory() { readout_.release_memory(); }
  /// Reads the devices, and does all that was put off.
  void flush();

  /// For the next step. It defers only if a device has been seen.
  void defer(bool wanted) { defers_ = wanted && has_device_; }

 private:
  void enqueue(const std::string& op, std::function<void()> work);

  SkipCounter& counter_;
  std::atomic<bool> defers_ = false;
  std::atomic<bool> has_device_ = false;
  Readout readout_;
  std::mutex mutex_;
  std::vector<std::pair<const std::string*, std::function<void()>>> waiting_;
};

}  // namespace freebench::compare
