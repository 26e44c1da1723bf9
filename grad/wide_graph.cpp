#include "grad/wide_graph.h"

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

std::shared_ptr<Buffer> WideGraph::buffer_of(const perturb::Twin& twin) const {
  const auto found = buffers_.find(&twin);  // its weak pointer keeps the address from being reused
  return found == buffers_.end() ? nullptr : found->second;
}

Access WideGraph::access_to(const perturb::TwinRef& twin, const at::Tensor& real,
                            const intercept::Replay* for_rows) {
  std::shared_ptr<Buffer>& buffer = buffers_[twin.get()];
  if (!buffer) {
    buffer = std::make_shared<Buffer>(
        Buffer{.twin = twin,
               .wide = twin->values,
               .real = compare::flat_view(real.storage(), twin->real_dtype).clone()});
    bytes_ += bytes_of(buffer->wide) * 3 / 2 + bytes_of(buffer->real);  // half have an adjoint at one time
  }
  Access access{.buffer = buffer,
                .sizes = at::DimVector(real.sizes()),
                .strides = at::DimVector(real.strides()),
                .offset = real.storage_offset()};
  if (for_rows != nullptr && for_rows->rows() != nullptr) {
    intercept::Rows rows = *for_rows->rows();
    rows.table = at::Tensor();
    access.rows = std::make_shared<const intercept::Rows>(std::move(rows));
  }
  return access;
}

std::vector<WideKernel::Input> WideGraph::inputs_of(const perturb::CheckedCall& checked,
                                                    const perturb::TwinRun& run) {
  const intercept::Replay& replay = *checked.replay;
  std::vector<WideKernel::Input> inputs(run.inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const intercept::Operand& operand = replay.operands()[i];
    WideKernel::Input& input = inputs[i];
    const at::Tensor& wide = run.wide[i];
    input.dtype = wide.scalar_type();
    if (const perturb::TwinRef& twin = run.inputs[i].twin; twin && wide.is_floating_point()) {
      input.access = access_to(twin, replay.whole(i), i == 0 ? &replay : nullptr);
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
  return inputs;
}

void WideGraph::add(const perturb::CheckedCall& checked, const perturb::TwinRun& run,
                    std::vector<WideKernel::Input> inputs) {
  const std::size_t position = added_++;
  if (checked.pairs.empty()) return;
  WideKernel& kernel =
      kernels.emplace_back(WideKernel{.site = {checked.label, checked.op, checked.named, checked.precision},
                                      .replay = run.wide_replay(),
                                      .dtype = run.dtype,
                                      .has_own_choices = run.has_own_choices(),
                                      .inputs = std::move(inputs),
                                      .results = std::vector<Access>(checked.results.size()),
                                      .position = position});
  for (intercept::Operand& operand : kernel.replay.operands()) operand.tensor = at::Tensor();
  for (const perturb::ResultPair& pair : checked.pairs) {
    const bool is_known = buffers_.contains(pair.twin.get());
    const bool is_rows = pair.written == 0 && checked.replay->rows() != nullptr;
    const Access& result = kernel.results[pair.index] = access_to(
        pair.twin, is_rows ? checked.replay->whole(0) : pair.actual, is_rows ? checked.replay : nullptr);
    kernel.underflows = kernel.underflows || compare::is_mostly_underflow(pair.measured->distance, {}, {});
    if (is_known) result.write(result.buffer->real, pair.actual);
  }
  for (const perturb::ResultPair& pair : checked.others) {
    if (pair.actual.is_floating_point()) access_to(pair.twin, pair.actual).buffer->is_statistic = true;
  }
  bytes_ += 2048;  // the bookkeeping
  kernel.bytes = bytes_ - std::exchange(counted_, bytes_);
  if (bytes_ > next_pruning_) drop_dead_ends();
}

WideGraph WideGraph::copy() const {
  WideGraph other = *this;
  std::unordered_map<const Buffer*, std::shared_ptr<Buffer>> copies;
  const auto replace = [&](std::shared_ptr<Buffer>& buffer) {
    if (!buffer) return;
    std::shared_ptr<Buffer>& made = copies[buffer.get()];
    buffer = made = made ? made : std::make_shared<Buffer>(*buffer);
  };
  for (auto& [twin, buffer] : other.buffers_) replace(buffer);
  for (WideKernel& kernel : other.kernels) {
    for (WideKernel::Input& input : kernel.inputs) replace(input.access.buffer);
    for (Access& result : kernel.results) replace(result.buffer);
  }
  return other;
}

void WideGraph::drop_dead_ends() {
  std::erase_if(buffers_, [](const auto& each) {
    const perturb::TwinRef twin = each.second->twin.lock();
    return !twin || twin->real.expired();
  });
  std::unordered_set<const Buffer*> needed;
  for (const auto& [twin, buffer] : buffers_) needed.insert(buffer.get());
  std::deque<WideKernel> kept;
  bytes_ = 0;
  for (WideKernel& kernel : kernels | std::views::reverse) {
    if (std::ranges::none_of(kernel.results,
                             [&](const Access& each) { return needed.contains(each.buffer.get()); }))
      continue;
    for (const WideKernel::Input& input : kernel.inputs) {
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
