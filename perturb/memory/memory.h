// Note [Within the job's memory]
// All that the shadow holds lives within one limit, and nothing is dropped to keep it. A twin that has waited
// longest becomes a residue. What still does not fit goes from a device to the host, and from there to files;
// see Note [One pool on the host]. A call that is too large for a device's limit runs wide on the host.
#pragma once

#include <freebench/report.h>

#include <unordered_map>

#include "common/precision.h"
#include "compare/deferred_queue.h"
#include "perturb/memory/held.h"
#include "perturb/memory/host_allocator.h"

namespace freebench::perturb {

/// For one thread at a time.
class Memory {
 public:
  /// While it lives, this thread's tensors are freebench's own, and count here.
  class Scope {
   public:
    explicit Scope(Memory& memory);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    PoolGuard pool_;
    Memory* outer_;
    std::int64_t outer_scratch_;
    std::int64_t outer_job_;
  };

  /// `cap` is in bytes. With 0 it is chosen by what the job leaves free.
  Memory(std::int64_t cap, compare::DeferredQueue& queue)
      : host(std::make_shared<HostPool>(cap)), cap_(cap), queue_(queue) {}

  ~Memory() { host->close(); }
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  /// That of the innermost Scope.
  static Memory& current();
  /// The tensor is about to be used.
  static void touch(const at::Tensor& tensor);

  /// Before a call of the program's: keeps within what the job leaves free now.
  void adapt(at::Device device);
  [[nodiscard]] std::int64_t limit(at::Device device);
  /// The most that the operands and results of one call may take there.
  [[nodiscard]] std::int64_t call_bytes(at::Device device);
  /// Whether a call of this size can run there. On the host, any can.
  [[nodiscard]] bool fits(std::int64_t bytes, at::Device device);
  /// The same for one that can run nowhere else. Unless there is a cap, it may take all that is free just
  /// now.
  [[nodiscard]] bool can_make_room(std::int64_t bytes, at::Device device);
  /// For what is never moved from a device, and on the host is used all at once, as the tape of a sweep.
  [[nodiscard]] bool may_keep(std::int64_t bytes, at::Device device);

  /// The step computes in this precision. A twin that is further off than such rounding explains stays whole.
  void allow_residues(const Precision& precision) { coarsest_ = coarser(coarsest_, &precision); }

  /// A copy, in pinned memory while there is room.
  [[nodiscard]] at::Tensor to_host(const at::Tensor& flat);
  /// For any thread.
  [[nodiscard]] bool has_device() const { return has_device_; }
  /// Whether less than `bytes` is free on some device.
  [[nodiscard]] bool is_short_of(std::int64_t bytes) const;
  /// The program needs the devices' memory: moves all that is not in use to the host.
  void leave_devices();
  /// With `is_last_for_now`, it frees what it has kept for the next step.
  void end_step(bool is_last_for_now);

  [[nodiscard]] MemoryUse use() const;

  const std::shared_ptr<HostPool> host;

 private:
  friend class Held;
  using Entry = Held::Entry;
  using State = Held::State;

  struct Side {
    std::shared_ptr<Held::Totals> totals = std::make_shared<Held::Totals>();
    std::vector<std::weak_ptr<Entry>> entries;  // some have died or left
    std::size_t next_pruning = 0;
    // Of a device.
    std::int64_t capacity = -1;
    std::int64_t job_peak = 0;
    std::int64_t limit = 0;

    [[nodiscard]] std::int64_t bytes(State state) const {
      return totals->at(static_cast<std::size_t>(state));
    }
    [[nodiscard]] std::int64_t bytes() const { return bytes(State::kWhole) + bytes(State::kResidue); }
  };

  static void has_arrived(const std::shared_ptr<Entry>& entry);
  static void is_used(Entry& entry);
  void keep_within(Side& side, std::int64_t bytes);
  static std::vector<std::shared_ptr<Entry>> oldest_first(Side& side, State state);
  bool shrink(Entry& entry) const;
  void send_away(Entry& entry);

  std::int64_t cap_;
  compare::DeferredQueue& queue_;
  std::unordered_map<at::Device, Side> sides_;
  std::atomic<bool> has_device_ = false;
  std::uint64_t clock_ = 0;
  const Precision* coarsest_ = nullptr;  // of this step
  std::int64_t job_ = 0;
  std::int64_t scratch_ = INT64_MAX;
  std::int64_t most_pinned_ = 0;
  std::shared_ptr<std::atomic<std::int64_t>> pinned_ = std::make_shared<std::atomic<std::int64_t>>();
  std::int64_t pinned_peak_ = 0;
  MemoryUse use_;
};

}  // namespace freebench::perturb
