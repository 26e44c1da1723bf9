#include "grad/tape.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/arange.h>

#include <ranges>
#include <unordered_set>

#include "compare/checksums.h"
#include "compare/measures.h"
#include "intercept/tensors.h"

namespace freebench::grad {
namespace {

at::Tensor view_of(const Access& access, const at::Tensor& flat) {
  return intercept::plain_view(flat, access.sizes, access.strides, access.offset);
}

/// Whether no two elements lie at one address, as far as the strides show it.
bool is_spread_out(const at::Tensor& view) {
  c10::SmallVector<std::pair<std::int64_t, std::int64_t>, 6> dims;
  for (std::int64_t d = 0; d < view.dim(); ++d) {
    if (view.size(d) > 1) dims.emplace_back(view.stride(d), view.size(d));
  }
  std::ranges::sort(dims);
  std::int64_t span = 1;
  for (const auto& [stride, size] : dims) {
    if (stride < span) return false;
    span += stride * (size - 1);
  }
  return true;
}

std::int64_t bytes_of(const at::Tensor& tensor) {
  return tensor.defined() ? static_cast<std::int64_t>(tensor.storage().nbytes()) : 0;
}

}  // namespace

at::Tensor Access::read(const at::Tensor& flat) const {
  return rows ? rows->read(view_of(*this, flat)) : view_of(*this, flat);
}

void Access::write(const at::Tensor& flat, const at::Tensor& values) const {
  rows ? rows->write(view_of(*this, flat), values) : intercept::overwrite(view_of(*this, flat), values);
}

void Access::add(const at::Tensor& flat, const at::Tensor& values) const {
  if (rows) return write(flat, read(flat).add(values));
  std::vector<std::int64_t> distinct(sizes.begin(), sizes.end());
  for (std::size_t d = 0; d < sizes.size(); ++d) {
    if (strides[d] == 0) distinct[d] = std::min<std::int64_t>(sizes[d], 1);
  }
  const at::Tensor view = intercept::plain_view(flat, distinct, strides, offset);
  if (is_spread_out(view)) return void(view.add_(values.sum_to_size(distinct)));
  const at::Tensor addresses = at::arange(flat.numel(), flat.options().dtype(at::kLong));
  flat.index_add_(0, view_of(*this, addresses).reshape(-1), values.reshape(-1).to(flat.scalar_type()));
}

std::shared_ptr<Buffer> Tape::buffer_of(const perturb::Twin& twin) const {
  const auto found = buffers_.find(twin.real._unsafe_get_target());
  return found != buffers_.end() && found->second->twin.lock().get() == &twin ? found->second : nullptr;
}

Access Tape::pin(const at::Tensor& tensor, perturb::Twins& twins) {
  std::shared_ptr<Buffer>& buffer = buffers_[intercept::storage_of(tensor)];
  if (!buffer) {
    const at::Tensor flat = compare::flat_view(tensor.storage(), tensor.scalar_type());
    bytes_ += 3 * flat.numel() * static_cast<std::int64_t>(sizeof(double));  // three replays are held at once
    if (!twins.has_room_for(bytes_, tensor.device())) throw Skipped{Skip::kMemoryLimit};
    const perturb::TwinRef twin = twins.find(flat);
    buffer = std::make_shared<Buffer>(tensor.storage().getWeakStorageImpl(), tensor.scalar_type());
    buffer->start = (twin ? twin->values : flat).to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
  }
  if (buffer->dtype != tensor.scalar_type()) throw Skipped{Skip::kNotFollowed};
  buffer->is_pinned = true;
  return {buffer, tensor};
}

/// Without a buffer for an exact tensor, unless that is pinned.
Access Tape::access_to(const perturb::TwinRef& twin, const at::Tensor& real,
                       const intercept::Replay* for_rows) {
  const auto found = buffers_.find(intercept::storage_of(real));
  Access access(found == buffers_.end() ? nullptr : found->second, real);
  if (!access.buffer || !(access.buffer->is_pinned || (twin && access.buffer->twin.lock() == twin))) {
    if (!twin) return {};
    const at::Tensor copy = compare::flat_view(real.storage(), twin->real_dtype).clone();
    access.buffer = buffers_[intercept::storage_of(real)] =
        std::make_shared<Buffer>(twin->real, twin->real_dtype, twin, twin->values, copy);
    bytes_ += bytes_of(twin->values) * 3 / 2 + bytes_of(copy);  // half have an adjoint at one time
  }
  if (for_rows != nullptr && for_rows->rows() != nullptr) {
    intercept::Rows rows = *for_rows->rows();
    rows.table = at::Tensor();
    access.rows = std::make_shared<const intercept::Rows>(std::move(rows));
  }
  return access;
}

void Tape::will_run(const perturb::CheckedCall& checked, const perturb::TwinRun& run) {
  const intercept::Replay& replay = *checked.replay;
  std::vector<TapedKernel::Input>& inputs = begun_[&checked] =
      std::vector<TapedKernel::Input>(run.inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const intercept::Operand& operand = replay.operands()[i];
    TapedKernel::Input& input = inputs[i];
    const at::Tensor& wide = run.wide[i];
    input.dtype = wide.scalar_type();
    if (wide.is_floating_point() && operand.argument->use != Argument::Use::kOut)
      input.access = access_to(run.inputs[i].twin, replay.whole(i), i == 0 ? &replay : nullptr);
    if (input.access.buffer) {
      if (!operand.is_written()) continue;
      input.wide = wide.clone();
      input.real = operand.tensor.clone();
    } else {
      const bool may_change = !wide.is_floating_point() || operand.is_written() ||
                              intercept::storage_of(wide) == intercept::storage_of(operand.tensor);
      input.wide =
          may_change && !wide.unsafeGetTensorImpl()->is_wrapped_number() ? intercept::copy_of(wide) : wide;
    }
    // A weight's wide copy is the twins' to count.
    if (input.wide.storage().use_count() == 1) bytes_ += bytes_of(input.wide) + bytes_of(input.real);
  }
}

void Tape::ran(const perturb::CheckedCall& checked, const perturb::TwinRun& run) {
  if (!begun_.contains(&checked))
    will_run(checked, run);  // a custom operator, within whose call the tape began
  std::vector<TapedKernel::Input> inputs = std::move(begun_.extract(&checked).mapped());
  const std::size_t position = added_++;
  if (checked.pairs.empty()) return;
  TapedKernel& kernel =
      kernels.emplace_back(TapedKernel{.site = {checked.label, checked.op, checked.named, checked.precision},
                                       .replay = run.wide_replay(),
                                       .dtype = run.dtype,
                                       .has_own_choices = run.has_own_choices(),
                                       .inputs = std::move(inputs),
                                       .results = std::vector<Access>(checked.results.size()),
                                       .position = position});
  for (intercept::Operand& operand : kernel.replay.operands()) operand.tensor = at::Tensor();
  for (const perturb::ResultPair& pair : checked.pairs) {
    const bool is_known = buffer_of(*pair.twin) != nullptr;
    const bool is_rows = pair.written == 0 && checked.replay->rows() != nullptr;
    const Access& result = kernel.results[pair.index] = access_to(
        pair.twin, is_rows ? checked.replay->whole(0) : pair.actual, is_rows ? checked.replay : nullptr);
    kernel.underflows = kernel.underflows || compare::is_mostly_underflow(pair.measured->distance, {}, {});
    if (is_known) result.write(result.buffer->real, pair.actual);
  }
  for (const perturb::ResultPair& pair : checked.others) {
    if (!pair.actual.is_floating_point()) continue;
    const Access statistic = access_to(pair.twin, pair.actual);
    statistic.buffer->is_statistic = true;
    if (pair.index > 0) kernel.results[pair.index] = statistic;
  }
  bytes_ += 2048;  // the bookkeeping
  kernel.bytes = bytes_ - std::exchange(counted_, bytes_);
  if (bytes_ > next_pruning_) drop_dead_ends();
}

void Tape::keep_only_start() {
  for (const TapedKernel& kernel : kernels) {
    for (const Access& result : kernel.results) {
      if (!result.buffer || !result.buffer->wide.defined()) continue;
      Buffer& buffer = *result.buffer;
      buffer.start = buffer.wide.new_zeros({1}, at::kDouble).expand(buffer.wide.sizes());
      buffer.wide = buffer.real = at::Tensor();
    }
  }
}

Tape::Values Tape::replay(Values values) const {
  std::unordered_set<const Buffer*> own;
  const auto flat = [&](const Access& access, bool to_write) -> const at::Tensor& {
    at::Tensor& each = values.try_emplace(access.buffer.get(), access.buffer->start).first->second;
    if (to_write && own.insert(access.buffer.get()).second) each = each.clone();
    return each;
  };
  for (const TapedKernel& kernel : kernels) {
    const auto operands = kernel.replay.operands();
    for (std::size_t i = 0; i < operands.size(); ++i) {  // first, since other operands may share their memory
      if (kernel.inputs[i].access.buffer && operands[i].is_written()) flat(kernel.inputs[i].access, true);
    }
    std::vector<at::Tensor> tensors;
    for (const TapedKernel::Input& input : kernel.inputs) {
      const at::ScalarType dtype = c10::isFloatingType(input.dtype) ? at::kDouble : input.dtype;
      tensors.push_back(input.access.buffer                     ? input.access.read(flat(input.access, false))
                        : operands[tensors.size()].is_written() ? input.wide.to(dtype, false, /*copy=*/true)
                                                                : input.wide);
    }
    const std::vector<at::Tensor> results = kernel.replay.run(tensors, {.widen_to = at::kDouble});
    for (std::size_t i = 0; i < kernel.results.size(); ++i) {
      const Access& target = kernel.results[i];
      if (!target.buffer || (results.at(i).defined() && results[i].is_alias_of(flat(target, true)))) continue;
      if (!results[i].defined() || (!target.rows && results[i].sizes() != at::IntArrayRef(target.sizes)))
        throw Skipped{Skip::kOtherShape};
      target.write(flat(target, true), results[i]);
    }
  }
  return values;
}

Tape Tape::copy() const {
  Tape other = *this;
  std::unordered_map<const Buffer*, std::shared_ptr<Buffer>> copies;
  const auto replace = [&](std::shared_ptr<Buffer>& buffer) {
    if (!buffer) return;
    std::shared_ptr<Buffer>& made = copies[buffer.get()];
    buffer = made = made ? made : std::make_shared<Buffer>(*buffer);
  };
  for (auto& [storage, buffer] : other.buffers_) replace(buffer);
  for (TapedKernel& kernel : other.kernels) {
    for (TapedKernel::Input& input : kernel.inputs) replace(input.access.buffer);
    for (Access& result : kernel.results) replace(result.buffer);
  }
  return other;
}

void Tape::drop_dead_ends() {
  std::erase_if(buffers_, [](const auto& each) {
    return each.second->storage.expired() || (!each.second->is_pinned && each.second->twin.expired());
  });
  std::unordered_set<const Buffer*> needed;
  for (const auto& [storage, buffer] : buffers_) needed.insert(buffer.get());
  std::deque<TapedKernel> kept;
  bytes_ = 0;
  for (TapedKernel& kernel : kernels | std::views::reverse) {
    if (std::ranges::none_of(kernel.results,
                             [&](const Access& each) { return needed.contains(each.buffer.get()); }))
      continue;
    for (const TapedKernel::Input& input : kernel.inputs) {
      if (input.access.buffer) needed.insert(input.access.buffer.get());
    }
    bytes_ += kernel.bytes;
    kept.push_front(std::move(kernel));
  }
  kernels = std::move(kept);
  counted_ = bytes_;
  next_pruning_ = std::max(next_pruning_, 2 * bytes_);
}

}  // namespace freebench::grad
