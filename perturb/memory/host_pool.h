// Note [One pool on the host]
// While freebench's own work runs, torch's large CPU tensors come from a pool, whichever code asks for them:
// twins, the tape, a replay, a kernel's temporaries. So one limit holds for all. Beyond it, those that were
// used longest ago go to temporary files, and keep their addresses.
#pragma once

#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "perturb/memory/pages.h"

namespace freebench::perturb {

/// Its tensors keep it alive, and may die on any thread. All else is for the one thread that may use them.
class HostPool : public std::enable_shared_from_this<HostPool> {
 public:
  /// Smaller tensors come from torch's allocator, and stay in memory.
  static constexpr std::int64_t kLeastBytes = 32 << 10;

  /// `cap` is in bytes. With 0 it is chosen by the size of the job.
  explicit HostPool(std::int64_t cap) : cap_(cap) {}

  /// Null if it keeps too many already. Throws std::bad_alloc.
  void* allocate(std::int64_t bytes);
  void release(void* data);
  /// The tensor at this address is about to be used. It may be anyone's.
  void touch(const void* data);

  /// Looks again at what the job leaves free, once that has `wanted` more, and keeps within half of it.
  void adapt(std::int64_t wanted = 0);
  /// Whether adapt() would give memory back. For any thread.
  [[nodiscard]] bool is_in_the_way(std::int64_t wanted) const;
  /// Moves all to files.
  void page_out_all();
  /// Frees what it has kept for reuse.
  void trim();
  /// The same from now on, since a tensor that a kernel has cached may keep the pool alive for good.
  void close();
  /// The job runs on a device, so the cap is that one's, and the host is there to take what does not fit.
  void serve_device() {
    takes_all_room_ = true;
    adapt();
  }

  [[nodiscard]] std::int64_t limit();
  [[nodiscard]] std::int64_t largest_limit() const { return std::max(largest_limit_, limit_); }
  /// Half of what the job leaves free, whatever the cap is. So much stays in the system's cache of files.
  [[nodiscard]] std::int64_t room();
  /// In memory or in files.
  [[nodiscard]] std::int64_t bytes() const { return resident_ + in_files_; }
  [[nodiscard]] std::int64_t most_resident() const { return most_resident_; }
  [[nodiscard]] std::int64_t most_in_files() const { return most_in_files_; }

 private:
  struct Block {
    Block(std::int64_t bytes, bool in_file) : pages(bytes, in_file) {}

    Pages pages;
    std::int64_t counted = 0;  // of `resident_`; 0 while it is paged out
  };
  using Blocks = std::list<Block>;

  void count(Block& block);
  bool try_disk(c10::function_ref<void()> work, std::int64_t wanted);
  void make_room(std::int64_t bytes, std::int64_t limit);
  void free_spare();
  std::int64_t trim_heap();
  Blocks::iterator take_spare(std::int64_t bytes);

  std::mutex mutex_;
  Blocks used_;       // the one that was used last is the last
  Blocks paged_out_;  // likewise
  Blocks spare_;      // new pages cost more than most kernels do
  std::unordered_map<const void*, Blocks::iterator> by_address_;
  std::multimap<std::int64_t, Blocks::iterator> spare_by_size_;

  std::int64_t cap_;
  std::int64_t limit_ = -1;
  std::int64_t largest_limit_ = 0;
  std::int64_t room_ = 0;
  bool takes_all_room_ = false;
  bool is_closed_ = false;
  std::int64_t asked_ = 0;  // since the limit was set
  std::int64_t spare_bytes_ = 0;
  std::int64_t most_used_ = 0;
  std::int64_t most_beside_ = 0;
  std::atomic<std::int64_t> resident_ = 0;
  std::atomic<std::int64_t> anonymous_ = 0;  // of that, what is in no file
  std::atomic<std::int64_t> in_files_ = 0;
  std::atomic<std::int64_t> most_resident_ = 0;
  std::atomic<std::int64_t> most_in_files_ = 0;
};

}  // namespace freebench::perturb
