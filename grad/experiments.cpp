#include "grad/experiments.h"

#include "compare/measures.h"
#include "compare/precision.h"
#include "perturb/rounding_noise.h"
#include "rules/tolerance.h"

namespace freebench::grad {
namespace {

using Tensors = Lane::Tensors;

bool is_product(const Operator& op) {
  return op.is(Family::kMatrixProducts) || op.is(Family::kConvolutions) || op.is(Family::kRecurrent);
}

/// For the weights that some product takes in another precision than their own, and the inputs that it
/// multiplies them with.
std::unordered_map<const c10::StorageImpl*, const Precision*> precisions_in_products(
    const Playback& steps, const Storages& parameters) {
  std::unordered_map<const c10::StorageImpl*, const Precision*> precisions;
  std::unordered_map<const Buffer*, const Leaf*> casts;
  for (const TapedKernel* kernel : steps.kernels()) {
    std::vector<const Leaf*> leaves;
    for (const auto& input : kernel->inputs) {
      if (const auto cast = casts.find(input.access.buffer.get()); cast != casts.end())
        leaves.push_back(cast->second);
      if (input.leaf.storage != nullptr) leaves.push_back(&input.leaf);
    }
    if (leaves.empty() || kernel->is_quantizer) continue;
    if (kernel->site.op->is(Family::kCasts)) casts[kernel->results[0].buffer.get()] = leaves.front();
    const auto is_weight = [&](const Leaf* each) {
      return each->is_trained || parameters.contains(each->storage);
    };
    if (!is_product(*kernel->site.op) || std::ranges::none_of(leaves, is_weight)) continue;
    for (const Leaf* each : leaves)
      precisions[each->storage] = coarser(precisions[each->storage], kernel->site.precision);
  }
  return precisions;
}

/// `wide` with the error that `real` has over `own`.
at::Tensor with_error(const at::Tensor& wide, const at::Tensor& real, const at::Tensor& own) {
  if (!wide.is_floating_point()) return real.where(real.ne(own), wide);
  const at::Tensor actual = real.to(wide.scalar_type());
  const at::Tensor error = actual.sub(own);
  if (std::isfinite(error.sum().item<double>())) return error.add_(wide);
  // An overflow is handed on as it is. What the kernel made of one that it was given is not its own error.
  return wide.add(error).where(error.isfinite(), actual.where(own.isfinite(), wide));
}

Distance own_error_of(const at::Tensor& real, const at::Tensor& own) {
  if (own.is_floating_point()) return compare::distance(real, own);
  return {.count = real.numel(), .error = std::sqrt(real.ne(own).sum().item<double>())};
}

bool are_comparable(const at::Tensor& a, const at::Tensor& b) {
  return a.defined() && b.defined() && a.sizes() == b.sizes();
}

/// The position after the last kernel that is chosen.
std::size_t end_of(const Playback& steps, const auto& is_chosen) {
  std::size_t end = 0;
  for (const TapedKernel* kernel : steps.kernels())
    end = is_chosen(*kernel) ? kernel->site.position + 1 : end;
  return end;
}

bool is_step(const TapedKernel& kernel) {
  return kernel.site.op->is(Family::kRounds) && !kernel.replay.pass_through;
}
bool is_kink(const TapedKernel& kernel) { return kernel.site.op->is(Family::kBranches) || is_step(kernel); }
bool makes_choices(const TapedKernel& kernel) {
  for (std::size_t i = 0; i < kernel.recorded.size(); ++i) {
    if (kernel.results[i].buffer && !c10::isFloatingType(kernel.results[i].buffer->dtype)) return true;
  }
  return false;
}

}  // namespace

void with_moved_inputs(const Playback& steps, const Storages& parameters, double roundings,
                       std::uint32_t seed, Playback::Deliver deliver) {
  const auto in_products = precisions_in_products(steps, parameters);
  perturb::RoundingNoise noise(seed);
  Lane lane([&](const Leaf& leaf, at::ScalarType dtype) {
    const Precision* precision = compare::find_precision(leaf.real.scalar_type());
    if (precision == nullptr || !c10::isFloatingType(dtype) || leaf.real.numel() == 0) return leaf.real;
    if (const auto found = in_products.find(leaf.storage);
        found != in_products.end() && !found->second->is_quantized())
      precision = coarser(precision, found->second);
    return noise.moved(leaf.real, dtype, roundings * rules::typical_rounding(*precision), leaf.storage,
                       leaf.offset);
  });
  steps.play(
      {&lane},
      [&](const TapedKernel& kernel) {
        Tensors operands = lane.operands(kernel, kernel.dtype);
        // No program tells values apart that differ by less than a rounding of float32.
        if (kernel.site.op->is(Family::kPicksByValue) && makes_choices(kernel) &&
            kernel.inputs[0].is_widened && kernel.dtype == at::kDouble)
          operands[0] =
              noise.moved(operands[0], kernel.dtype, roundings * rules::typical_rounding(kFloat32), &kernel);
        Tensors results = results_of(kernel, operands, kernel.dtype);
        if (kernel.format_error > 0) {
          at::Tensor& levels = results[kernel.replay.pass_through->result];
          levels = noise.moved(levels, kernel.dtype, roundings * kernel.format_error, &kernel);
        }
        lane.commit(kernel, operands, results);
      },
      deliver);
}

rules::OwnErrors with_errors_of(const Playback& steps, const rules::Sites& sites, Playback::Deliver deliver) {
  const auto is_chosen = [&](const TapedKernel& kernel) { return sites.contains(kernel.blamed); };
  const std::size_t end = end_of(steps, is_chosen);
  Lane wide = Lane::wide();
  Lane real = Lane::real();
  rules::OwnErrors errors;
  steps.play(
      {&wide, &real},
      [&](const TapedKernel& kernel) {
        if (!is_chosen(kernel)) {
          if (kernel.site.position < end) real.run(kernel, std::nullopt);
          return wide.run(kernel, kernel.dtype);
        }
        const Tensors given = real.operands(kernel, std::nullopt);
        Tensors widened = given;
        for (std::size_t i = 0; i < given.size(); ++i) {
          const at::ScalarType dtype = kernel.inputs[i].is_widened && given[i].scalar_type() != at::kDouble
                                           ? kernel.dtype
                                           : given[i].scalar_type();
          const at::Tensor there = intercept::moved(given[i], kernel.replay.wide_side(given[i].device()));
          widened[i] = intercept::converted(
              kernel.replay.operands()[i].is_written() ? intercept::copy_of(there) : there, dtype);
        }
        const Tensors own = results_of(kernel, std::exchange(widened, {}), kernel.dtype);
        const Tensors actual = results_of(kernel, given, std::nullopt);
        const Tensors operands = wide.operands(kernel, kernel.dtype);
        Tensors results = results_of(kernel, operands, kernel.dtype);
        for (std::size_t i = 0; i < results.size() && !kernel.takes_recorded; ++i) {
          if (!kernel.results.at(i).buffer || !are_comparable(actual[i], own[i]) ||
              !are_comparable(results[i], own[i]))
            continue;
          const at::Tensor beside = intercept::moved(actual[i], own[i].device());
          errors[{kernel.site.position, i}] = own_error_of(beside, own[i]);
          results[i] = with_error(results[i], beside, own[i]);
        }
        real.commit(kernel, given, actual);
        wide.commit(kernel, operands, results);
      },
      deliver);
  return errors;
}

bool has_branches(const Playback& steps) {
  return std::ranges::any_of(steps.kernels(),
                             [](const TapedKernel* each) { return is_kink(*each) || makes_choices(*each); });
}

void with_programs_branches(const Playback& steps, Playback::Deliver deliver) {
  const std::size_t end = end_of(steps, is_kink);
  Lane wide = Lane::wide();
  Lane real = Lane::real();
  steps.play(
      {&wide, &real},
      [&](const TapedKernel& kernel) {
        Tensors operands = wide.operands(kernel, kernel.dtype);
        if (is_kink(kernel)) {
          const std::size_t side = operands.size() > 1 && kernel.site.op->is(Family::kBranches) ? 1 : 0;
          operands[side] = real.operands(kernel, std::nullopt)[side].to(
              operands[side].options(), /*non_blocking=*/false, /*copy=*/true);
        }
        if (kernel.site.position < end) real.run(kernel, std::nullopt);
        Tensors results = results_of(kernel, operands, kernel.dtype);
        for (std::size_t i = 0; i < kernel.recorded.size(); ++i) {
          if (kernel.recorded[i].defined() && !kernel.recorded[i].is_floating_point())
            results[i] = kernel.recorded[i];
        }
        wide.commit(kernel, operands, results);
      },
      deliver);
}

void with_repair(const Playback& steps, c10::function_ref<bool(const rules::Kernel&)> is_repaired,
                 at::ScalarType dtype, Playback::Deliver deliver) {
  Lane lane = Lane::real();
  steps.play(
      {&lane},
      [&](const TapedKernel& kernel) {
        const bool is_quantized = kernel.replay.pass_through && kernel.replay.pass_through->is_on;
        const bool is_wide = (is_repaired(kernel.site) && !is_quantized) || !kernel.replay.may_repeat();
        const bool has_double =
            std::ranges::count(kernel.inputs, at::kDouble, &TapedKernel::Input::real_dtype) > 0 &&
            kernel.site.precision == &kFloat64;
        lane.run(kernel, !is_wide ? std::nullopt : Lane::Width(has_double ? at::kDouble : dtype));
      },
      deliver);
}

void with_wide_constants(const Playback& steps, const rules::Sites& sites, Playback::Deliver deliver) {
  Lane lane = Lane::wide();
  steps.play(
      {&lane},
      [&](const TapedKernel& kernel) {
        if (!kernel.constants || !sites.contains(kernel.blamed)) return lane.run(kernel, kernel.dtype);
        const Tensors operands = lane.operands(kernel, kernel.dtype);
        lane.commit(kernel, operands, kernel.constants->run(kernel.replay, operands));
      },
      deliver);
}

bool inherits_error(const Playback& steps) {
  const auto is_far = [](const Leaf& leaf) {
    if (!leaf.wide.defined() || leaf.storage == nullptr) return false;
    const Precision* precision = compare::find_precision(leaf.real.scalar_type());
    return precision == nullptr ||
           compare::distance(leaf.real, leaf.wide).relative() > rules::default_tolerance(*precision);
  };
  for (const TapedKernel* kernel : steps.kernels()) {
    for (const auto& input : kernel->inputs) {
      if (is_far(input.access.buffer ? input.access.buffer->start : input.leaf)) return true;
    }
  }
  return false;
}

std::optional<intercept::Replay> call_at(const Tape& tape, std::size_t position) {
  const auto found =
      std::ranges::find(tape.kernels, position, [](const TapedKernel& each) { return each.site.position; });
  if (found == tape.kernels.end()) return std::nullopt;
  std::vector<Moment> inputs;
  for (const auto& input : found->inputs) {
    if (input.access.buffer) inputs.push_back({input.access.buffer, position});
  }
  Lane lane = Lane::real();
  Lane kept = Lane::real();
  Playback(tape, inputs)
      .play(
          {&lane}, [&](const TapedKernel& kernel) { lane.run(kernel, std::nullopt); },
          [&](std::size_t i, const at::Tensor& flat) { kept.set(*inputs[i].buffer, flat.clone()); });
  intercept::Replay call = found->replay;
  const Tensors operands = kept.operands(*found, std::nullopt);
  for (std::size_t i = 0; i < operands.size(); ++i) call.operands()[i].tensor = operands[i];
  return call;
}

}  // namespace freebench::grad
