#include "grad/playback.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>

#include <numeric>
#include <ranges>

#include "intercept/references.h"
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

/// In the program's dtypes a kernel must run where the program ran it, if there is any room.
bool runs_on_host(const TapedKernel& kernel, Lane::Width width) {
  if (!kernel.replay.widens_on_host() || width) return kernel.replay.widens_on_host();
  if (!kernel.replay.op().runs_on_cpu) return false;
  std::int64_t bytes = 0;
  const auto add = [&](const Access& access, at::ScalarType dtype) {
    bytes += (access.buffer ? access.buffer->size : c10::multiply_integers(access.sizes)) *
             static_cast<std::int64_t>(c10::elementSize(dtype));
  };
  for (const TapedKernel::Input& input : kernel.inputs) add(input.access, input.real_dtype);
  for (const Access& result : kernel.results) {
    if (result.buffer) add(result, result.buffer->dtype);
  }
  return !perturb::Memory::current().can_make_room(bytes, kernel.replay.device());
}

/// Zeros with the shapes and dtypes of the program's results, for a reference that lays its own out by them.
Lane::Tensors like_results(const TapedKernel& kernel) {
  Lane::Tensors zeros;
  if (!kernel.replay.op().reference->is_set()) return zeros;
  for (const Access& result : kernel.results) {
    zeros.push_back(!result.buffer
                        ? at::Tensor()
                        : at::zeros({}, at::TensorOptions(result.buffer->dtype)
                                            .device(kernel.replay.wide_side(kernel.replay.device())))
                              .expand(result.sizes));
  }
  return zeros;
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

at::Tensor Lane::start_of(const Leaf& leaf, at::ScalarType dtype, std::optional<at::Device> device) const {
  Leaf there = leaf;
  for (at::Tensor* each : {&there.real, &there.wide}) {
    perturb::Memory::touch(*each);
    if (device) *each = intercept::moved(*each, *device);
  }
  return start_(there, dtype);
}

at::Tensor Lane::values(const Buffer& buffer, at::ScalarType dtype, std::optional<at::Device> device) {
  perturb::Held& flat = values_[&buffer].flat;
  if (!flat.defined() && !buffer.start.real.defined()) throw Skipped{Skip::kNotFollowed};
  if (!flat.defined()) flat = perturb::Held(start_of(buffer.start, dtype, device));
  return device ? flat.on(*device) : flat.get();
}

at::Tensor Lane::writable(const Buffer& buffer, at::ScalarType dtype, std::optional<at::Device> device) {
  at::Tensor tensor = values(buffer, dtype, device);
  const at::ScalarType held = tensor.scalar_type();
  auto& [flat, is_own] = values_[&buffer];
  if (std::exchange(is_own, true) && can_hold(held, dtype)) return tensor;
  tensor = tensor.to(can_hold(held, dtype) ? held : dtype, /*non_blocking=*/false, /*copy=*/true);
  flat = perturb::Held(tensor);
  return tensor;
}

Lane::Tensors Lane::operands(const TapedKernel& kernel, Width width) {
  const auto described = kernel.replay.operands();
  const bool on_host = runs_on_host(kernel, width);
  const auto side_of = [&](const TapedKernel::Input& input) { return on_host ? at::kCPU : input.device; };
  for (std::size_t i = 0; i < described.size(); ++i) {  // first, since other operands may share their memory
    const TapedKernel::Input& input = kernel.inputs[i];
    if (input.access.buffer && described[i].is_written())
      writable(*input.access.buffer, dtype_of(input, width), side_of(input));
  }
  Tensors tensors;
  for (const TapedKernel::Input& input : kernel.inputs) {
    const at::ScalarType dtype = dtype_of(input, width);
    if (input.access.buffer) {
      tensors.push_back(intercept::converted(
          input.access.read(values(*input.access.buffer, dtype, side_of(input))), dtype));
    } else if (!input.leaf.real.defined()) {
      tensors.push_back(at::empty(input.access.sizes, at::TensorOptions(dtype).device(side_of(input))));
    } else {
      const bool is_number = input.leaf.real.unsafeGetTensorImpl()->is_wrapped_number();
      const at::Tensor leaf = is_number
                                  ? input.leaf.real
                                  : intercept::converted(start_of(input.leaf, dtype, side_of(input)), dtype);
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
                             made.storage_offset() == 0 && made.storage().use_count() == 1 &&
                             made.use_count() == 1;
      held = {perturb::Held(may_adopt ? intercept::plain_view(made, {buffer.size}, {1}, 0)
                                      : made.new_empty({buffer.size})),
              true};
    }
    if (!held.flat.defined() || !made.is_alias_of(held.flat.get()))
      target.write(writable(buffer, made.scalar_type(), std::nullopt), made);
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
  Lane::Tensors recorded = kernel.recorded;
  for (at::Tensor& each : recorded) each = intercept::moved(each, replay.wide_side(replay.device()));
  if (kernel.takes_recorded || (!width && !replay.may_repeat())) return recorded;
  if (!width)
    return replay.run(operands, {.on_cpu = replay.widens_on_host() && replay.op().runs_on_cpu &&
                                           std::ranges::all_of(operands, &at::Tensor::is_cpu)});
  if (auto masked = perturb::with_programs_mask(replay, operands, recorded)) return std::move(*masked);
  Lane::Tensors results = replay.run(operands, {.widen_to = width, .results = like_results(kernel)});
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
