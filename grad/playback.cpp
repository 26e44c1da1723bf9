#include "grad/playback.h"

#include <ATen/ops/empty.h>

#include <numeric>
#include <ranges>

#include "perturb/shadow/ties.h"

namespace freebench::grad {
namespace {

at::ScalarType dtype_of(const TapedKernel::Input& input, Lane::Width width) {
  if (!width || !input.is_widened) return input.real_dtype;
  return input.real_dtype == at::kDouble ? at::kDouble : *width;
}

/// Quantised levels are floating in a wide run.
bool can_hold(at::ScalarType held, at::ScalarType values) {
  if (held == values) return true;
  return c10::isFloatingType(held) && c10::elementSize(held) > 2 &&
         (c10::elementSize(held) > c10::elementSize(values) || !c10::isFloatingType(values));
}

void for_each_buffer(const TapedKernel& kernel, const auto& visit) {
  for (const TapedKernel::Input& input : kernel.inputs) visit(input.access.buffer.get());
  for (const Access& result : kernel.results) visit(result.buffer.get());
}

}  // namespace

Lane Lane::real() {
  return Lane([](const Leaf& leaf, at::ScalarType /*dtype*/) { return leaf.real; });
}

Lane Lane::wide() {
  return Lane([](const Leaf& leaf, at::ScalarType /*dtype*/) { return leaf.best(); });
}

const at::Tensor& Lane::values(const Buffer& buffer, at::ScalarType dtype) {
  at::Tensor& flat = values_[&buffer].flat;
  if (!flat.defined() && !buffer.start.real.defined()) throw Skipped{Skip::kNotFollowed};
  if (!flat.defined()) flat = start_(buffer.start, dtype);
  return flat;
}

const at::Tensor& Lane::writable(const Buffer& buffer, at::ScalarType dtype) {
  const at::ScalarType held = values(buffer, dtype).scalar_type();
  auto& [flat, is_own] = values_[&buffer];
  if (!std::exchange(is_own, true) || !can_hold(held, dtype))
    flat = flat.to(can_hold(held, dtype) ? held : dtype, /*non_blocking=*/false, /*copy=*/true);
  return flat;
}

Lane::Tensors Lane::operands(const TapedKernel& kernel, Width width) {
  const auto described = kernel.replay.operands();
  for (std::size_t i = 0; i < described.size(); ++i) {  // first, since other operands may share their memory
    const TapedKernel::Input& input = kernel.inputs[i];
    if (input.access.buffer && described[i].is_written())
      writable(*input.access.buffer, dtype_of(input, width));
  }
  Tensors tensors;
  for (const TapedKernel::Input& input : kernel.inputs) {
    const at::ScalarType dtype = dtype_of(input, width);
    if (input.access.buffer) {
      tensors.push_back(intercept::converted(input.access.read(values(*input.access.buffer, dtype)), dtype));
    } else if (!input.leaf.real.defined()) {
      tensors.push_back(
          at::empty(input.access.sizes, at::TensorOptions(dtype).device(kernel.replay.device())));
    } else {
      const bool is_number = input.leaf.real.unsafeGetTensorImpl()->is_wrapped_number();
      const at::Tensor leaf =
          is_number ? input.leaf.real : intercept::converted(start_(input.leaf, dtype), dtype);
      tensors.push_back(described[tensors.size()].is_written() ? intercept::copy_of(leaf) : leaf);
    }
  }
  return tensors;
}

void Lane::commit(const TapedKernel& kernel, const Tensors& operands, const Tensors& results) {
  const auto write = [&](const Access& target, const at::Tensor& made) {
    if (!made.defined() || (!target.rows && made.sizes() != at::IntArrayRef(target.sizes)))
      throw Skipped{Skip::kOtherShape};
    const Buffer& buffer = *target.buffer;
    Values& held = values_[&buffer];
    if (!held.flat.defined() && !buffer.start.real.defined()) {
      const bool may_adopt = made.strides() == at::IntArrayRef(target.strides) &&
                             made.storage_offset() == 0 && made.storage().use_count() == 1;
      held = {may_adopt ? intercept::plain_view(made, {buffer.size}, {1}, 0) : made.new_empty({buffer.size}),
              true};
    }
    if (!held.flat.defined() || !made.is_alias_of(held.flat))
      target.write(writable(buffer, made.scalar_type()), made);
  };
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const Access& access = kernel.inputs[i].access;
    if (access.buffer && kernel.replay.operands()[i].argument->use == Argument::Use::kHiddenWrite)
      write(access, operands[i]);
  }
  for (std::size_t i = 0; i < kernel.results.size(); ++i) {
    if (kernel.results[i].buffer) write(kernel.results[i], results.at(i));
  }
}

void Lane::run(const TapedKernel& kernel, Width width) {
  const Tensors tensors = operands(kernel, width);
  commit(kernel, tensors, results_of(kernel, tensors, width));
}

Lane::Tensors results_of(const TapedKernel& kernel, const Lane::Tensors& operands, Lane::Width width) {
  const intercept::Replay& replay = kernel.replay;
  const Lane::Tensors& recorded = kernel.recorded;
  if (kernel.takes_recorded || (!width && !replay.may_repeat())) return recorded;
  if (!width) return replay.run(operands, {});
  if (auto masked = perturb::with_programs_mask(replay, operands, recorded)) return std::move(*masked);
  Lane::Tensors results = replay.run(operands, {.widen_to = width});
  perturb::align_signs(replay.op(), recorded, results);
  perturb::align_order(replay, operands, recorded, results);
  // An index beyond what the program had could fail a device's assertion, which ends the program.
  for (std::size_t i = 0; i < recorded.size(); ++i) {
    if (recorded[i].defined() && !recorded[i].is_cpu() && recorded[i].scalar_type() == at::kLong &&
        recorded[i].numel() > 0)
      results.at(i) = results[i].clamp(recorded[i].min(), recorded[i].max());
  }
  return results;
}

Playback::Playback(const Tape& tape, std::vector<Moment> moments) : moments_(std::move(moments)) {
  for (const auto& [buffer, position] : moments_)
    last_use_[buffer.get()] = std::max(last_use_[buffer.get()], position);
  for (const TapedKernel& kernel : tape.kernels | std::views::reverse) {
    const std::size_t position = kernel.site.position;
    const auto is_needed = [&](const Access& each) {
      const auto found = last_use_.find(each.buffer.get());
      return each.buffer && found != last_use_.end() && found->second > position;
    };
    bool writes_needed = std::ranges::any_of(kernel.results, is_needed);
    for (std::size_t i = 0; i < kernel.inputs.size(); ++i)
      writes_needed =
          writes_needed || (kernel.replay.operands()[i].is_written() && is_needed(kernel.inputs[i].access));
    if (!writes_needed) continue;
    kernels_.push_back(&kernel);
    for_each_buffer(kernel,
                    [&](const Buffer* each) { last_use_[each] = std::max(last_use_[each], position); });
  }
  std::ranges::reverse(kernels_);
}

void Playback::play(std::initializer_list<Lane*> lanes, c10::function_ref<void(const TapedKernel&)> step,
                    Deliver deliver) const {
  // A buffer is delivered as soon as its last kernel has written it, so that the gradients are not all held
  // at once.
  std::unordered_map<const Buffer*, std::vector<std::size_t>> waiting;
  std::vector<std::size_t> ready_after(moments_.size(), SIZE_MAX);
  std::unordered_map<const Buffer*, const TapedKernel*> last_kernel;
  for (std::size_t i = 0; i < moments_.size(); ++i) waiting[moments_[i].buffer.get()].push_back(i);
  for (const TapedKernel* kernel : kernels_) {
    for_each_buffer(*kernel, [&](const Buffer* buffer) {
      last_kernel[buffer] = kernel;
      for (const std::size_t i : waiting[buffer]) {
        if (kernel->site.position < moments_[i].position) ready_after[i] = kernel->site.position;
      }
    });
  }
  Lane& first = **lanes.begin();
  for (std::size_t i = 0; i < moments_.size(); ++i) {
    if (ready_after[i] == SIZE_MAX) deliver(i, first.values(*moments_[i].buffer, at::kFloat));
  }
  for (const TapedKernel* kernel : kernels_) {
    step(*kernel);
    for_each_buffer(*kernel, [&](const Buffer* buffer) {
      for (const std::size_t i : waiting[buffer]) {
        if (ready_after[i] != kernel->site.position) continue;
        ready_after[i] = SIZE_MAX;
        deliver(i, first.values(*buffer, kernel->dtype));
      }
      if (last_kernel[buffer] != kernel) return;
      for (Lane* lane : lanes) lane->release(buffer);
    });
  }
}

}  // namespace freebench::grad
