// Stands before torch's CPU allocator. See Note [One pool on the host].
#pragma once

#include <functional>
#include <shared_mutex>

#include "perturb/memory/host_pool.h"

namespace freebench::perturb {

/// While it lives, this thread's large CPU tensors come from `pool`; or, if that is null, from torch.
class PoolGuard {
 public:
  explicit PoolGuard(HostPool* pool);
  ~PoolGuard();
  PoolGuard(const PoolGuard&) = delete;
  PoolGuard& operator=(const PoolGuard&) = delete;

 private:
  HostPool* outer_;
  bool was_guarded_;
};

/// How urgently the program needs memory that freebench holds.
enum class Need : std::uint8_t {
  kAhead,       ///< it is about to allocate, and little is free
  kFailed,      ///< its allocation has failed, and will be tried again
  kLastChance,  ///< and has failed again
};

/// While it lives, it is asked on the program's threads to give way.
struct Tenant {
  using GiveWay = std::function<void(Need, std::int64_t bytes)>;

  void ask(Need need, std::int64_t bytes);

  std::shared_ptr<HostPool> pool;
  GiveWay give_way;         ///< it must not throw
  std::shared_mutex mutex;  ///< whoever calls that shares it
};
std::shared_ptr<Tenant> add_tenant(std::shared_ptr<HostPool> pool, Tenant::GiveWay give_way);

}  // namespace freebench::perturb
