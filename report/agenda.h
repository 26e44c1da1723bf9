// Work that needs measurements. See Note [One read per step].
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <vector>

#include "compare/chunks.h"
#include "compare/readout.h"
#include "report/ledger.h"

namespace freebench {

/// Runs work at once or, in a step that defers, in order when the step ends. Use it within an Aside.
class Agenda {
 public:
  explicit Agenda(Ledger& ledger) : ledger_(ledger) {}

  [[nodiscard]] bool defers() const { return defers_; }
  /// Whether it does, or may have begun to by the end of a call that another thread is making.
  [[nodiscard]] bool may_defer() const { return has_device_; }
  /// Null unless it defers.
  compare::Readout* readout() { return defers_ ? &readout_ : nullptr; }

  /// Says that something is being measured there.
  void note(at::Device device) {
    if (!has_device_ && (!device.is_cpu() || compare::default_route() == compare::Route::kAten))
      has_device_ = true;
  }

  /// If `work` is put off and then throws, that counts as a failure of `op`, which must outlast it.
  template <class Work>
  void then(const std::string& op, Work&& work) {
    if (defers_) {
      put_off(op, std::forward<Work>(work));
    } else {
      work();
    }
  }

  /// Reads the devices, and does all that was put off.
  void settle();

  /// For the next step. It defers only if a device has been seen.
  void defer(bool wanted) { defers_ = wanted && has_device_; }

 private:
  void put_off(const std::string& op, std::function<void()> work);

  Ledger& ledger_;
  std::atomic<bool> defers_ = false;
  std::atomic<bool> has_device_ = false;
  compare::Readout readout_;
  std::mutex mutex_;
  std::vector<std::pair<const std::string*, std::function<void()>>> waiting_;
};

}  // namespace freebench
