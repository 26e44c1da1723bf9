#include "perturb/memory/memory.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>

#include "compare/precision.h"
#include "perturb/memory/free_memory.h"

namespace freebench::perturb {
namespace {

// How a limit is shared. A kernel whose error is replayed needs about three times its operands and results.
constexpr std::int64_t kWaitingShare = 3;
constexpr std::int64_t kCallShare = 6;
constexpr std::int64_t kScratchShare = 16;
/// Of the host's free memory. The system cannot take it back, and each rank on the machine wants as much.
constexpr std::int64_t kPinnedShare = 32;
/// A job whose peak has filled its device still has this much free for most of a step.
constexpr std::int64_t kLeastOnDevice = 64 << 20;

/// A residue adds a hundredth to a twin's error, which up to here is less than one rounding.
constexpr double kMostRoundings = 64;

thread_local Memory* memory_in_use = nullptr;

}  // namespace

Memory::Scope::Scope(Memory& memory)
    : pool_(memory.host.get()),
      outer_(std::exchange(memory_in_use, &memory)),
      outer_scratch_(std::exchange(compare::scratch_bytes, memory.scratch_)),
      outer_job_(std::exchange(compare::job_bytes, memory.job_)) {}

Memory::Scope::~Scope() {
  memory_in_use = outer_;
  compare::scratch_bytes = outer_scratch_;
  compare::job_bytes = outer_job_;
}

Memory& Memory::current() {
  if (memory_in_use == nullptr) throw std::logic_error("the shadow's tensors are used outside its scope");
  return *memory_in_use;
}

void Memory::touch(const at::Tensor& tensor) {
  if (tensor.defined() && tensor.is_cpu() &&
      std::cmp_greater_equal(tensor.storage().nbytes(), HostPool::kLeastBytes))
    current().host->touch(tensor.storage().data());
}

void Memory::adapt(at::Device device) {
  if (device.is_cpu()) return;
  Side& side = sides_[device];
  const DeviceUse now = use_of(device);
  if (!has_device_.exchange(true)) {
    host->serve_device();
    most_pinned_ = free_on_host() / kPinnedShare;
  }
  // Once freebench has run, the allocator's own peak is no longer the job's.
  const std::int64_t of_job = now.allocated - side.bytes();
  side.job_peak = std::max(side.job_peak > 0 ? side.job_peak : now.peak, of_job);
  if (side.capacity < 0) side.capacity = capacity_of(device);
  side.limit = std::max(side.capacity - side.job_peak, std::min(side.capacity - of_job, kLeastOnDevice)) / 2;
  if (cap_ > 0) side.limit = std::min(side.limit, cap_);
  use_.limit = std::max(use_.limit, side.limit);
  compare::scratch_bytes = scratch_ = side.limit / kScratchShare;
  compare::job_bytes = job_ = side.job_peak;
  keep_within(side, side.limit / kWaitingShare);
}

std::int64_t Memory::limit(at::Device device) {
  if (device.is_cpu()) return host->limit();
  if (sides_[device].capacity < 0) adapt(device);
  return sides_[device].limit;
}

std::int64_t Memory::call_bytes(at::Device device) {
  return std::max(limit(device) / kCallShare, HostPool::kLeastBytes);
}

bool Memory::fits(std::int64_t bytes, at::Device device) {
  return device.is_cpu() || bytes <= call_bytes(device);
}

bool Memory::can_make_room(std::int64_t bytes, at::Device device) {
  if (fits(bytes, device)) return true;
  Side& side = sides_[device];
  const std::int64_t free = side.capacity - use_of(device).allocated + side.bytes();
  const std::int64_t room = (cap_ > 0 ? std::min(cap_, free) : free) - (3 * bytes);
  if (room >= 0) keep_within(side, room);
  return room >= 0;
}

bool Memory::may_keep(std::int64_t bytes, at::Device device) {
  return bytes <= (device.is_cpu() ? host->room() : limit(device) / 2);
}

bool Memory::is_short_of(std::int64_t bytes) const {
  return std::ranges::any_of(sides_, [&](const auto& each) {
    const auto& [device, side] = each;
    return !device.is_cpu() && side.bytes() > 0 && side.capacity >= 0 &&
           side.capacity - use_of(device).allocated < bytes;
  });
}

void Memory::is_used(Entry& entry) {
  entry.last_use = ++current().clock_;
  touch(entry.whole);
}

void Memory::has_arrived(const std::shared_ptr<Entry>& entry) {
  const at::Tensor in_use = entry->whole;
  const at::Device device = in_use.device();
  entry->stream = device.is_cpu() ? std::nullopt : std::optional(compare::current_stream(device));
  entry->become(State::kAway);
  // On the host, the pool sees to all but residues.
  const bool may_shrink =
      entry->real && entry->home.is_cpu() && entry->whole_bytes() >= HostPool::kLeastBytes;
  if (device.is_cpu() && !may_shrink) return;
  Memory& self = current();
  Side& side = self.sides_[device];
  if (std::exchange(entry->totals, side.totals) != side.totals) side.entries.push_back(entry);
  entry->become(State::kWhole);
  entry->last_use = ++self.clock_;
  if (side.entries.size() > side.next_pruning) {
    std::erase_if(side.entries, [](const auto& each) { return each.expired(); });
    side.next_pruning = (2 * side.entries.size()) + 64;
  }
  if (!device.is_cpu()) self.use_.on_device = std::max(self.use_.on_device, side.bytes());
  self.keep_within(side, device.is_cpu() ? self.host->limit() * 3 / 4 : self.limit(device) / kWaitingShare);
}

std::vector<std::shared_ptr<Held::Entry>> Memory::oldest_first(Side& side, State state) {
  std::vector<std::shared_ptr<Entry>> found;
  for (const std::weak_ptr<Entry>& each : side.entries) {
    std::shared_ptr<Entry> entry = each.lock();
    if (entry && entry->totals == side.totals && entry->state == state && !entry->is_in_use())
      found.push_back(std::move(entry));
  }
  std::ranges::sort(found, {}, &Entry::last_use);
  return found;
}

/// Whole tensors may take half of `bytes`, and whatever the residues leave.
void Memory::keep_within(Side& side, std::int64_t bytes) {
  if (side.bytes() <= bytes) return;
  queue_.join_streams();
  const std::int64_t aim = bytes - (bytes / 8);  // so that the next call need not sort again
  for (const std::shared_ptr<Entry>& entry : oldest_first(side, State::kWhole)) {
    if (side.bytes() <= aim || side.bytes(State::kWhole) <= aim / 2) break;
    if (entry->state == State::kWhole && !shrink(*entry)) send_away(*entry);
  }
  if (side.bytes() <= aim) return;
  for (const std::shared_ptr<Entry>& entry : oldest_first(side, State::kResidue)) {
    if (side.bytes() > aim) send_away(*entry);
  }
}

bool Memory::shrink(Entry& entry) const {
  const at::Tensor real = entry.real_values();
  if (coarsest_ == nullptr || !real.defined() || compare::find_precision(real.scalar_type()) == nullptr ||
      entry.whole_bytes() < HostPool::kLeastBytes)
    return false;
  entry.residue = Residue::between(real, entry.whole, kMostRoundings * coarsest_->roundoff);
  if (!entry.residue) return false;
  entry.whole.reset();
  entry.was_residue = true;
  entry.become(State::kResidue);
  return true;
}

void Memory::send_away(Entry& entry) {
  at::Tensor& held = entry.residue ? entry.residue->bytes : entry.whole;
  if (!held.is_cpu()) held = to_host(held);
  entry.stream.reset();
  entry.become(State::kAway);
}

at::Tensor Memory::to_host(const at::Tensor& flat) {
  const auto bytes = static_cast<std::int64_t>(flat.nbytes());
  const at::TensorOptions options = flat.options().device(at::kCPU);
  if (bytes < HostPool::kLeastBytes || *pinned_ + bytes > most_pinned_)
    return at::empty(flat.sizes(), options).copy_(flat);
  const PoolGuard not_pooled(nullptr);
  const at::Tensor copy = at::empty(flat.sizes(), options.pinned_memory(true)).copy_(flat);
  pinned_peak_ = std::max<std::int64_t>(pinned_peak_, *pinned_ += bytes);
  return at::from_blob(
      copy.data_ptr(), copy.sizes(), [copy, bytes, total = pinned_](void* /*data*/) { *total -= bytes; },
      options);
}

void Memory::leave_devices() {
  queue_.join_streams();
  for (auto& [device, side] : sides_) {
    if (device.is_cpu()) continue;
    for (const State state : {State::kWhole, State::kResidue}) {
      for (const std::shared_ptr<Entry>& entry : oldest_first(side, state)) send_away(*entry);
    }
  }
}

void Memory::end_step(bool is_last_for_now) {
  for (auto& [device, side] : sides_) side.capacity = -1;  // other processes may share it
  coarsest_ = nullptr;
  if (is_last_for_now) host->trim();
}

MemoryUse Memory::use() const {
  MemoryUse use = use_;
  if (!has_device_) use.limit = host->largest_limit();
  use.on_host = host->most_resident() + pinned_peak_;
  use.on_disk = host->most_in_files();
  return use;
}

}  // namespace freebench::perturb
