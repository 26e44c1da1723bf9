#include "perturb/memory/host_allocator.h"

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <pthread.h>

#include "perturb/memory/free_memory.h"

namespace freebench::perturb {
namespace {

/// A cgroup gives no second chance, so what is free is looked at whenever the program has asked for this
/// much.
constexpr std::int64_t kAskedBetweenLooks = 32 << 20;

thread_local HostPool* pool_in_use = nullptr;
thread_local bool is_guarded = false;

/// The program's own tensors are torch's, as without it. It is never taken out again: oneDNN frees through
/// whichever allocator is there at the time.
class HostAllocator final : public c10::Allocator {
 public:
  static HostAllocator& instance() {
    static HostAllocator* const made = [] {
      auto* allocator = new HostAllocator;
      pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                     [] { instance().begin_child(); });
      c10::SetCPUAllocator(allocator);
      return allocator;
    }();
    return *made;
  }

  void add(const std::shared_ptr<Tenant>& tenant) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(tenants_, [](const auto& each) { return each.expired(); });
    tenants_.push_back(tenant);
  }

  c10::DataPtr allocate(std::size_t size) override {
    const auto bytes = static_cast<std::int64_t>(size);
    if (!is_guarded) return for_program(bytes);
    // Within a parallel region, other threads may be writing what the pool would page out.
    const bool is_pooled =
        pool_in_use != nullptr && bytes >= HostPool::kLeastBytes && !at::in_parallel_region();
    void* const data = is_pooled ? pool_in_use->allocate(bytes) : nullptr;
    if (data == nullptr) return torchs_->allocate(size);
    const std::scoped_lock lock(mutex_);
    owners_.emplace(data, pool_in_use->shared_from_this());
    return {data, data, &release, c10::kCPU};
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    torchs_->copy_data(to, from, bytes);
  }

 private:
  static void release(void* data) {
    HostAllocator& self = instance();
    std::unique_lock lock(self.mutex_);
    const auto owner = self.owners_.extract(data);
    lock.unlock();
    if (!owner) return self.torchs_->raw_deallocate(data);
    if (owner.mapped()) owner.mapped()->release(data);
  }

  /// A forked child must not touch the pools, whose locks other threads may have held.
  void begin_child() {
    tenants_.clear();
    for (auto& [data, pool] : owners_) inherited_.push_back(std::move(pool));
    mutex_.unlock();
  }

  void ask(Need need, std::int64_t bytes) {
    if (at::in_parallel_region()) return;  // it may be one of freebench's, whose first thread has the lock
    std::unique_lock lock(mutex_);
    const std::vector<std::weak_ptr<Tenant>> tenants = tenants_;
    lock.unlock();
    for (const std::weak_ptr<Tenant>& each : tenants) {
      const std::shared_ptr<Tenant> tenant = each.lock();
      if (!tenant || tenant->pool->bytes() == 0) continue;
      if (need == Need::kAhead ? tenant->pool->is_in_the_way(bytes)
                               : bytes <= free_on_host() + tenant->pool->bytes())
        tenant->ask(need, bytes);
    }
  }

  c10::DataPtr for_program(std::int64_t bytes) {
    if (bytes >= HostPool::kLeastBytes && asked_.fetch_add(bytes) + bytes > kAskedBetweenLooks) {
      asked_ = 0;
      ask(Need::kAhead, bytes);
      // A malloc that fails opens another arena, and so leaves fewer addresses than it found.
      if (bytes > free_addresses()) ask(Need::kLastChance, bytes);
    }
    for (const Need need : {Need::kFailed, Need::kLastChance}) {
      try {
        return torchs_->allocate(bytes);
      } catch (const c10::Error&) {
        ask(need, bytes);
      }
    }
    return torchs_->allocate(bytes);
  }

  c10::Allocator* torchs_ = c10::GetCPUAllocator();
  std::atomic<std::int64_t> asked_ = 0;
  std::mutex mutex_;
  std::unordered_map<void*, std::shared_ptr<HostPool>> owners_;
  std::vector<std::weak_ptr<Tenant>> tenants_;
  std::vector<std::shared_ptr<HostPool>> inherited_;
};

}  // namespace

void Tenant::ask(Need need, std::int64_t bytes) {
  const std::shared_lock lock(mutex, std::try_to_lock);
  if (lock && give_way) give_way(need, bytes);
}

PoolGuard::PoolGuard(HostPool* pool)
    : outer_(std::exchange(pool_in_use, pool)), was_guarded_(std::exchange(is_guarded, true)) {}

PoolGuard::~PoolGuard() {
  pool_in_use = outer_;
  is_guarded = was_guarded_;
}

std::shared_ptr<Tenant> add_tenant(std::shared_ptr<HostPool> pool, Tenant::GiveWay give_way) {
  auto tenant = std::make_shared<Tenant>(std::move(pool), std::move(give_way));
  HostAllocator::instance().add(tenant);
  return tenant;
}

}  // namespace freebench::perturb
