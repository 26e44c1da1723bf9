#include "perturb/memory/held.h"

#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "common/skip.h"
#include "compare/checksums.h"
#include "compare/device/traits.h"
#include "perturb/memory/memory.h"

namespace freebench::perturb {

bool Held::Entry::is_in_use() const {
  return whole.defined() && (whole.use_count() > 1 || whole.storage().use_count() > 1);
}

at::Tensor Held::Entry::real_values() const {
  const c10::Storage storage = real ? c10::Storage(real->lock()) : c10::Storage();
  const bool fits = storage && std::cmp_equal(storage.nbytes() / c10::elementSize(real_dtype), count);
  return fits ? compare::flat_view(storage, real_dtype) : at::Tensor();
}

void Held::Entry::become(State next) {
  if (state != State::kAway) totals->at(static_cast<std::size_t>(state)) -= counted;
  state = next;
  if (next == State::kAway) return;
  counted = residue ? residue->bytes.numel() : whole_bytes();
  totals->at(static_cast<std::size_t>(next)) += counted;
}

Held::Held(at::Tensor flat) : entry_(std::make_shared<Entry>(std::move(flat))) {
  Memory::has_arrived(entry_);
}

Held::Held(at::Tensor flat, const at::Tensor& real) : entry_(std::make_shared<Entry>(std::move(flat))) {
  entry_->real = real.storage().getWeakStorageImpl();
  entry_->real_dtype = real.scalar_type();
  entry_->home = real.device();
  Memory::has_arrived(entry_);
}

void Held::keep_whole() const {
  entry_->real.reset();
  if (entry_->home.is_cpu()) entry_->become(State::kAway);
}

at::Device Held::side_when_restored() const {
  return Memory::current().fits(nbytes(), entry_->home) ? entry_->home : at::kCPU;
}

at::Tensor Held::restored(at::Device device) const {
  const at::Tensor real = entry_->real_values();
  const std::optional<Residue>& residue = entry_->residue;
  if (!real.defined() || !residue) throw Skipped{Skip::kNoData};
  at::Tensor whole = at::empty({numel()}, real.options().dtype(scalar_type()).device(device));
  Memory::touch(residue->bytes);
  residue->restore(real, whole);
  return whole;
}

at::Tensor Held::read() const { return entry_->residue ? restored(side_when_restored()) : get(); }

at::Tensor Held::get() const { return on(entry_->residue ? side_when_restored() : entry_->whole.device()); }

at::Tensor Held::on(at::Device device) const {
  Entry& entry = *entry_;
  const bool arrives = entry.residue || entry.whole.device() != device;
  if (entry.residue) {
    entry.whole = restored(device);
    entry.residue.reset();
  } else if (arrives) {
    Memory::touch(entry.whole);
    entry.whole =
        device.is_cpu() ? Memory::current().to_host(entry.whole) : entry.whole.to(device, entry.dtype);
  }
  at::Tensor whole = entry.whole;  // so that it stays
  arrives ? Memory::has_arrived(entry_) : Memory::is_used(entry);
  if (entry.stream) {
    if (const c10::Stream now = compare::current_stream(device); now != entry.stream)
      c10::impl::VirtualGuardImpl(device.type()).recordDataPtrOnStream(whole.storage().data_ptr(), now);
  }
  return whole;
}

}  // namespace freebench::perturb
