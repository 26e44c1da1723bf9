#include "grad/tape.h"

#include <cstring>
#include <ranges>
#include <unordered_set>

#include "compare/checksums.h"
#include "perturb/shadow/ties.h"

namespace freebench::grad {
namespace {

constexpr std::int64_t kBookkeeping = 2048;  // bytes for each kernel

at::Tensor whole_storage(const at::Tensor& tensor) {
  return compare::flat_view(tensor.storage(), tensor.scalar_type());
}

bool is_cheap_to_copy(const at::Tensor& tensor) { return tensor.storage().nbytes() <= 4 << 20; }

bool have_same_bits(const at::Tensor& a, const at::Tensor& b) {
  if (a.nbytes() != b.nbytes()) return false;
  return a.is_cpu() ? std::memcmp(a.const_data_ptr(), b.const_data_ptr(), a.nbytes()) == 0
                    : a.view(at::kByte).equal(b.view(at::kByte));
}

void take_rows(Access& access, const intercept::Replay& replay) {
  if (!access.buffer || replay.rows() == nullptr) return;
  intercept::Rows rows = *replay.rows();
  rows.table = at::Tensor();
  access.rows = std::make_shared<const intercept::Rows>(std::move(rows));
}

}  // namespace

at::Tensor Tape::snapshot_on_host(const at::Tensor& tensor) {
  at::Tensor copy = intercept::moved(tensor, at::kCPU);
  const Snapshot* known = snapshots_.find(intercept::storage_of(tensor));
  const c10::Storage earlier = known != nullptr ? c10::Storage(known->copy.lock()) : c10::Storage();
  if (const at::Tensor flat = earlier ? compare::flat_view(earlier, tensor.scalar_type()) : at::Tensor();
      flat.defined() && have_same_bits(flat, whole_storage(copy)))
    return intercept::plain_view(flat, copy.sizes(), copy.strides(), 0);
  snapshots_.set(tensor, {copy.storage().getWeakStorageImpl()});
  bytes_ += static_cast<std::int64_t>(copy.storage().nbytes());
  return copy;
}

at::Tensor Tape::snapshot(const at::Tensor& tensor) {
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
  if (use_ == Use::kStep && !tensor.is_cpu()) return snapshot_on_host(tensor);
  const std::int64_t extent = intercept::extent_of(tensor);
  const bool is_compact = extent <= 2 * tensor.numel() && !tensor.is_neg();
  if (!is_compact || tensor.numel() == 0 || 2 * extent * tensor.itemsize() < tensor.storage().nbytes()) {
    at::Tensor copy = is_compact ? intercept::copy_of(tensor) : tensor.clone(at::MemoryFormat::Contiguous);
    bytes_ += static_cast<std::int64_t>(copy.storage().nbytes());
    return copy;
  }
  const at::Tensor flat = whole_storage(tensor);
  const Snapshot* known = snapshots_.find(intercept::storage_of(tensor));
  const c10::Storage earlier = known != nullptr ? c10::Storage(known->copy.lock()) : c10::Storage();
  at::Tensor copy = earlier ? compare::flat_view(earlier, tensor.scalar_type()) : at::Tensor();
  perturb::Memory::touch(copy);
  if (!copy.defined() || !have_same_bits(copy, flat)) {
    copy = flat.view(at::kByte).clone().view(tensor.scalar_type());
    snapshots_.set(tensor, {copy.storage().getWeakStorageImpl()});
    bytes_ += static_cast<std::int64_t>(copy.nbytes());
  }
  return intercept::plain_view(copy, tensor.sizes(), tensor.strides(), tensor.storage_offset());
}

std::shared_ptr<Buffer> Tape::buffer_of(const perturb::Twin& twin) const {
  const auto found = buffers_.find(twin.real._unsafe_get_target());
  const bool is_current = found != buffers_.end() && found->second->twin.lock().get() == &twin &&
                          found->second->refreshes == twin.refreshes;
  return is_current ? found->second : nullptr;
}

std::shared_ptr<Buffer> Tape::known_buffer(const at::Tensor& real, const perturb::Twin* twin) const {
  const auto found = buffers_.find(intercept::storage_of(real));
  if (found == buffers_.end() || found->second->dtype != real.scalar_type()) return nullptr;
  const Buffer& buffer = *found->second;
  if (!buffer.is_pinned) return twin != nullptr ? buffer_of(*twin) : nullptr;
  return !buffer.choices.defined() || have_same_bits(buffer.choices, whole_storage(real)) ? found->second
                                                                                          : nullptr;
}

std::shared_ptr<Buffer> Tape::add_buffer(const at::Tensor& real, const perturb::TwinRef& twin) {
  auto buffer = std::make_shared<Buffer>(
      Buffer{.storage = real.storage().getWeakStorageImpl(),
             .dtype = real.scalar_type(),
             .size = static_cast<std::int64_t>(real.storage().nbytes() / real.itemsize()),
             .twin = twin,
             .refreshes = twin ? twin->refreshes : 0,
             .is_pinned = !twin});
  if (use_ == Use::kSweep && twin) {
    buffer->wide = twin->values.on(real.device());
    bytes_ += twin->values.nbytes() * 3 / 2;  // half have an adjoint at one time
  }
  return buffers_[intercept::storage_of(real)] = buffer;
}

Access Tape::pin(const at::Tensor& tensor, perturb::Shadow& shadow) {
  const at::Tensor flat = whole_storage(tensor);
  if (!shadow.memory.may_keep(bytes_ + (4 * flat.numel() * static_cast<std::int64_t>(sizeof(double))),
                              tensor.device()))
    throw Skipped{Skip::kMemoryLimit};  // three replays are held at once
  const perturb::TwinRef twin = shadow.twins.find(flat);
  std::shared_ptr<Buffer> buffer = known_buffer(tensor, twin.get());
  if (!buffer) {
    buffer = add_buffer(tensor, nullptr);
    buffer->start = {.real = snapshot(flat),
                     .wide = twin ? snapshot(twin->values.on(flat.device())) : at::Tensor()};
  }
  buffer->is_pinned = buffer->is_needed = true;
  return {buffer, tensor};
}

TapedKernel::Input Tape::input_of(const intercept::Replay& replay, const perturb::TwinRun& run,
                                  std::size_t index) {
  const intercept::Operand& operand = replay.operands()[index];
  const at::Tensor& whole = replay.whole(index);
  const auto& [twin, had_twin, is_overwritten] = run.inputs[index];
  TapedKernel::Input input{
      .access = {nullptr, whole},
      .real_dtype = whole.scalar_type(),
      .device = whole.device(),
      .is_widened = run.wide[index].is_floating_point() && !whole.unsafeGetTensorImpl()->is_wrapped_number()};
  if (operand.argument->use == Argument::Use::kOut) return input;
  const bool is_choice = !input.is_widened && use_ == Use::kSweep;
  std::shared_ptr<Buffer>& buffer = input.access.buffer =
      is_choice ? nullptr : known_buffer(whole, twin.get());
  // A twin that was made for a few rows holds nothing elsewhere, and its storage may be too large to copy.
  const bool gets_buffer =
      !buffer && twin && !is_choice &&
      (use_ == Use::kSweep || !twin->checksum.has_gaps() || (!had_twin && is_cheap_to_copy(whole)));
  const auto leaf_of = [&](const at::Tensor& real, const at::Tensor& wide) {
    return Leaf{snapshot(real), had_twin ? snapshot(wide) : at::Tensor(), intercept::storage_of(whole),
                real.storage_offset(), operand.required_grad && operand.is_leaf};
  };
  if (gets_buffer) {
    buffer = add_buffer(whole, twin);
    if (use_ != Use::kSweep) buffer->start = leaf_of(whole_storage(whole), twin->values.get());
  }
  if (!buffer) input.leaf = leaf_of(operand.tensor, run.wide[index]);
  if (index == 0) take_rows(input.access, replay);
  if (buffer && operand.is_written() && use_ == Use::kSweep) {
    input.overwritten = run.wide[index].clone();
    bytes_ += static_cast<std::int64_t>(input.overwritten.nbytes());
  }
  return input;
}

void Tape::will_run(const perturb::CheckedCall& checked, const perturb::TwinRun& run) {
  std::vector<TapedKernel::Input> inputs;
  inputs.reserve(run.inputs.size());
  for (std::size_t i = 0; i < run.inputs.size(); ++i) inputs.push_back(input_of(*checked.replay, run, i));
  begun_[&checked] = std::move(inputs);
}

Access Tape::result_of(const perturb::CheckedCall& checked, const perturb::ResultPair& pair) {
  const bool is_rows = pair.written == 0 && checked.replay->rows() != nullptr;
  const at::Tensor& real = is_rows ? checked.replay->whole(0) : pair.actual;
  Access access(known_buffer(real, pair.twin.get()), real);
  if (!access.buffer &&
      (use_ == Use::kSweep || !pair.twin->checksum.has_gaps() || (!pair.written && is_cheap_to_copy(real)))) {
    access.buffer = add_buffer(real, pair.twin);
    const bool is_filled =
        real.is_non_overlapping_and_dense() && real.numel() == access.buffer->size && !is_rows;
    if (!is_filled && use_ != Use::kSweep)
      access.buffer->start = {snapshot(whole_storage(real)), pair.twin->checksum.has_gaps()
                                                                 ? at::Tensor()
                                                                 : snapshot(pair.twin->values.get())};
  }
  if (!access.buffer) forget(real);
  if (is_rows) take_rows(access, *checked.replay);
  return access;
}

void Tape::record_results(TapedKernel& kernel, const perturb::CheckedCall& checked,
                          const perturb::TwinRun& run) {
  const Operator& op = *checked.op;
  kernel.takes_recorded = run.quantization && run.quantization->rounds_scale();
  const bool needs_all =
      kernel.takes_recorded || !checked.replay->may_repeat() || perturb::follows_program(op);
  for (std::size_t i = 0; i < checked.results.size() && use_ != Use::kSweep; ++i) {
    const at::Tensor& real = checked.results[i];
    if (!real.defined() || (op.is(Family::kReturnsMask) && i == 0)) continue;
    const bool is_choice = !real.is_floating_point() && !run.has_narrow_levels();
    if (is_choice && use_ == Use::kFunction && !kernel.results[i].buffer && checked.replay->is_new(real) &&
        real.is_contiguous() && real.nbytes() == real.storage().nbytes()) {
      kernel.results[i] = {add_buffer(real, nullptr), real};
      kernel.results[i].buffer->choices = snapshot(whole_storage(real));
    }
    if (!needs_all && !(is_choice && kernel.results[i].buffer)) continue;
    kernel.recorded.resize(checked.results.size());
    kernel.recorded[i] = snapshot(real);
  }
}

TapedKernel* Tape::ran(const perturb::CheckedCall& checked, const perturb::TwinRun& run) {
  if (!begun_.contains(&checked))
    will_run(checked, run);  // a custom operator, within whose call the tape began
  TapedKernel kernel{.site = {checked.label, checked.op, checked.named, checked.precision, added_++},
                     .blamed = checked.label.place,
                     .replay = *checked.replay,
                     .dtype = run.dtype,
                     .inputs = std::move(begun_.extract(&checked).mapped()),
                     .results = std::vector<Access>(checked.results.size()),
                     .is_quantizer = run.quantization && run.quantization->step};
  kernel.replay.release_tensors();
  for (const perturb::ResultPair& pair : checked.pairs) kernel.results[pair.index] = result_of(checked, pair);
  for (const perturb::ResultPair& pair : checked.others) {
    const bool is_hidden = pair.written && checked.replay->operands()[*pair.written].argument->use ==
                                               Argument::Use::kHiddenWrite;
    if (!pair.twin || (use_ == Use::kSweep && !pair.actual.is_floating_point())) continue;
    const Access access = result_of(checked, pair);
    if (access.buffer) access.buffer->is_statistic = true;
    if (!is_hidden) kernel.results[pair.index] = access;
  }
  record_results(kernel, checked, run);
  if (std::ranges::none_of(kernel.results, [](const Access& each) { return each.buffer != nullptr; }))
    return nullptr;
  for (TapedKernel& earlier : kernels | std::views::reverse |
                                  std::views::take(kernel.is_quantizer ? perturb::kLongestQuantizer : 0)) {
    if (earlier.is_quantizer) break;
    if (earlier.replay.pass_through && earlier.replay.pass_through->is_on) earlier.blamed = kernel.blamed;
  }
  bytes_ += kBookkeeping;
  kernel.bytes = bytes_ - std::exchange(counted_, bytes_);
  kernels.push_back(std::move(kernel));
  if (bytes_ > next_pruning_) drop_dead_ends();
  return !kernels.empty() && kernels.back().site.position + 1 == added_ ? &kernels.back() : nullptr;
}

void Tape::copied(const perturb::CheckedCall& copy, const perturb::Twin& source,
                  const perturb::TwinRef& target) {
  const std::shared_ptr<Buffer> from = buffer_of(source);
  if (!from) return;
  const at::Tensor flat = compare::flat_view(copy.replay->whole(0).storage(), target->real_dtype);
  const Access to(add_buffer(flat, target), flat);
  const auto input = [&](std::shared_ptr<Buffer> buffer) {
    return TapedKernel::Input{.access = {std::move(buffer), flat},
                              .real_dtype = target->real_dtype,
                              .device = flat.device(),
                              .is_widened = true};
  };
  kernels.push_back({.site = {copy.label, copy.op, copy.named, copy.precision, added_++},
                     .blamed = copy.label.place,
                     .replay = *copy.replay,
                     .dtype = target->values.scalar_type(),
                     .inputs = {input(nullptr), input(from)},
                     .results = {to}});
  kernels.back().replay.release_tensors();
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
  const auto is_needed = [&](const Access& each) {
    return each.buffer && (each.buffer->is_needed || needed.contains(each.buffer.get()));
  };
  std::deque<TapedKernel> kept;
  bytes_ = 0;
  for (TapedKernel& kernel : kernels | std::views::reverse) {
    const bool writes_needed = kernel.replay.op().writes &&
                               std::ranges::any_of(kernel.inputs, is_needed, &TapedKernel::Input::access);
    if (!writes_needed && std::ranges::none_of(kernel.results, is_needed)) continue;
    for (const TapedKernel::Input& input : kernel.inputs) needed.insert(input.access.buffer.get());
    bytes_ += kernel.bytes;
    kept.push_front(std::move(kernel));
  }
  kernels = std::move(kept);
  counted_ = bytes_;
  next_pruning_ = std::max(next_pruning_, 2 * bytes_);
}

}  // namespace freebench::grad
