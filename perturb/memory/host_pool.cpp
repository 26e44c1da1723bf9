#include "perturb/memory/host_pool.h"

#include <malloc.h>

#include <algorithm>
#include <ranges>

#include "perturb/memory/free_memory.h"

namespace freebench::perturb {
namespace {

/// Each may be a mapping of its own, and a process has 65,530 in all.
constexpr std::size_t kMostBlocks = 30'000;
/// A small job may have this much, which no machine misses, and a large one a fifth of its own size.
constexpr std::int64_t kSmallPool = 256 << 20;
constexpr std::int64_t kGrowthBetweenLooks = 32 << 20;
/// Blocks that are fetched ahead; and that are paged out once more, since a kernel may have been using them.
constexpr int kNeighbours = 4;

}  // namespace

std::int64_t HostPool::limit() {
  if (limit_ < 0) adapt();
  return limit_;
}

std::int64_t HostPool::room() {
  if (limit_ < 0) adapt();
  return room_;
}

bool HostPool::is_in_the_way(std::int64_t wanted) const {
  return anonymous_ > 0 && free_on_host() - wanted < anonymous_;
}

/// freebench's many small objects settle in the holes of the program's heap, whose next tensors then no
/// longer fit there. Returns what the process holds beside the pool.
std::int64_t HostPool::trim_heap() {
  if (resident_on_host() - anonymous_ > most_beside_ + kGrowthBetweenLooks) {
    if (most_beside_ > 0) malloc_trim(0);
    most_beside_ = std::max(most_beside_, resident_on_host() - anonymous_);
  }
  return most_beside_;
}

void HostPool::adapt(std::int64_t wanted) {
  largest_limit_ = largest_limit();
  limit_ = room_ = std::max<std::int64_t>(free_on_host() - wanted + anonymous_, 0) / 2;
  const std::int64_t of_job = trim_heap();
  if (!takes_all_room_) limit_ = std::min(limit_, cap_ > 0 ? cap_ : std::max(kSmallPool, of_job / 5));
  asked_ = 0;
  const std::scoped_lock lock(mutex_);
  make_room(0, limit_);
}

void HostPool::page_out_all() {
  const std::scoped_lock lock(mutex_);
  make_room(0, 0);
}

void HostPool::trim() {
  const std::scoped_lock lock(mutex_);
  while (!spare_.empty()) free_spare();
  most_used_ = 0;
}

void HostPool::close() {
  const std::scoped_lock lock(mutex_);
  is_closed_ = true;
  while (!spare_.empty()) free_spare();
}

void HostPool::free_spare() {
  const auto [first, last] = spare_by_size_.equal_range(spare_.front().pages.bytes());
  spare_by_size_.erase(
      std::find_if(first, last, [&](const auto& each) { return each.second == spare_.begin(); }));
  resident_ -= spare_.front().counted;
  anonymous_ -= spare_.front().counted;
  spare_bytes_ -= spare_.front().counted;
  spare_.pop_front();
}

/// Without a cap, a job whose disk is full gets the memory that is free. Then this returns false.
bool HostPool::try_disk(c10::function_ref<void()> work, std::int64_t wanted) {
  try {
    work();
    return true;
  } catch (const NoRoomOnDisk&) {
    if (cap_ > 0 || limit_ == room_ || resident_ + wanted > room_) throw;
    takes_all_room_ = true;
    limit_ = room_;
    return false;
  }
}

void HostPool::make_room(std::int64_t bytes, std::int64_t limit) {
  while (resident_ + bytes > limit && !spare_.empty()) free_spare();
  if (resident_ + bytes <= limit) return;
  for (Block& block : paged_out_ | std::views::reverse | std::views::take(kNeighbours))
    block.pages.page_out();
  while (resident_ + bytes > limit && !used_.empty()) {
    Block& oldest = used_.front();
    const bool was_in_file = oldest.pages.is_in_file();
    if (!try_disk([&] { oldest.pages.page_out(); }, bytes)) return;
    if (!was_in_file) {
      in_files_ += oldest.pages.bytes();
      anonymous_ -= oldest.pages.bytes();
    }
    most_in_files_ = std::max<std::int64_t>(most_in_files_, in_files_);
    resident_ -= std::exchange(oldest.counted, 0);
    paged_out_.splice(paged_out_.end(), used_, used_.begin());
  }
}

/// The pages of a file are the system's to take back, so one that is too large for the limit counts in part.
void HostPool::count(Block& block) {
  block.counted = block.pages.is_in_file() ? std::clamp<std::int64_t>(limit_ / 2, 1, block.pages.bytes())
                                           : block.pages.bytes();
  resident_ += block.counted;
  most_resident_ = std::max<std::int64_t>(most_resident_, resident_);
}

/// The latest of those that fit best, which is the likeliest to be in the CPU's cache.
HostPool::Blocks::iterator HostPool::take_spare(std::int64_t bytes) {
  auto best = spare_by_size_.lower_bound(bytes);
  if (best == spare_by_size_.end() || best->first > bytes + (bytes / 8)) return used_.end();
  best = std::prev(spare_by_size_.upper_bound(best->first));
  const auto block = best->second;
  spare_by_size_.erase(best);
  spare_bytes_ -= block->counted;
  used_.splice(used_.end(), spare_, block);
  return block;
}

void* HostPool::allocate(std::int64_t bytes) {
  if (limit_ < 0 || asked_ > kGrowthBetweenLooks) adapt();
  bytes = Pages::rounded_up(bytes);
  asked_ += bytes;
  const std::scoped_lock lock(mutex_);
  auto block = take_spare(bytes);
  if (block == used_.end()) {
    if (by_address_.size() >= kMostBlocks) return nullptr;
    most_used_ = std::max(most_used_, resident_ - spare_bytes_ + bytes);
    while (resident_ + bytes > most_used_ + (most_used_ / 4) && !spare_.empty()) free_spare();
    make_room(std::min(bytes, limit_ / 2), limit_);
    const bool in_file =
        bytes > limit_ / 2 && try_disk([&] { used_.emplace_back(bytes, /*in_file=*/true); }, bytes);
    if (!in_file) used_.emplace_back(bytes, /*in_file=*/false);
    block = std::prev(used_.end());
    count(*block);
    (in_file ? in_files_ : anonymous_) += bytes;
    most_in_files_ = std::max<std::int64_t>(most_in_files_, in_files_);
  }
  by_address_.emplace(block->pages.data(), block);
  return block->pages.data();
}

void HostPool::release(void* data) {
  const std::scoped_lock lock(mutex_);
  const auto block = by_address_.extract(data).mapped();
  if (block->pages.is_in_file()) {
    resident_ -= block->counted;
    in_files_ -= block->pages.bytes();
    (block->counted > 0 ? used_ : paged_out_).erase(block);
    return;
  }
  spare_bytes_ += block->counted;
  spare_by_size_.emplace(block->pages.bytes(), block);
  spare_.splice(spare_.end(), used_, block);
  if (is_closed_) free_spare();
}

void HostPool::touch(const void* data) {
  const std::scoped_lock lock(mutex_);
  const auto found = by_address_.find(data);
  if (found == by_address_.end()) return;
  const auto block = found->second;
  if (block->counted > 0) return used_.splice(used_.end(), used_, block);
  make_room(std::min(block->pages.bytes(), limit_ / 2), limit_);
  // Backward reads them in the reverse of the order in which they went.
  for (const Block& each :
       std::ranges::subrange(paged_out_.begin(), block) | std::views::reverse | std::views::take(kNeighbours))
    each.pages.fetch_ahead();
  used_.splice(used_.end(), paged_out_, block);
  count(*block);
}

}  // namespace freebench::perturb
