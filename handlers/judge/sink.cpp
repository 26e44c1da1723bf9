#include "handlers/judge/sink.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/zeros_like.h>

#include "compare/checksums.h"
#include "compare/measures.h"
#include "handlers/samples.h"
#include "rules/tolerance.h"

namespace freebench::handlers {
namespace {

/// Integers differ or do not.
Distance distance_of(const at::Tensor& values, const at::Tensor& reference, const at::Tensor& focus) {
  if (!reference.is_floating_point()) {
    const auto count = static_cast<double>(reference.numel());
    return {.count = reference.numel(),
            .error = std::sqrt(values.ne(reference).sum().item<double>()),
            .reference = std::sqrt(count)};
  }
  const auto shown = [&](const at::Tensor& each) {
    return focus.defined() ? each.to(reference.scalar_type()).masked_select(focus) : each;
  };
  return compare::distance(shown(values), shown(reference));
}

at::Tensor worst_block_of(const at::Tensor& real, const at::Tensor& wide) {
  constexpr std::int64_t kBlock = 512;
  const at::Tensor squares = real.to(wide.scalar_type()).sub(wide).nan_to_num_(0, 0, 0).square_();
  const at::Tensor sums =
      at::constant_pad_nd(squares, {0, kBlock - (squares.numel() % kBlock)}).view({-1, kBlock}).sum(1);
  const auto first = kBlock * sums.argmax().item<std::int64_t>();
  at::Tensor is_within = at::zeros_like(wide, at::kBool);
  is_within.slice(0, first, first + kBlock).fill_(true);
  return is_within;
}

}  // namespace

Sink::Key Sink::key() const {
  const bool is_named =
      ends.size() != 1 || !parameter.empty() || (reach == rules::Reach::kGradient && !is_part);
  const rules::Kernel* last = is_named ? nullptr : ends.front().link->kernel.get();
  return {reach, parameter, last != nullptr ? last->label.place : nullptr,
          last != nullptr ? last->op : nullptr};
}

Sink sink_of(const rules::ErrorState& state, rules::Reach reach) {
  Sink sink;
  sink.reach = reach;
  sink.error = std::max(state.error, state.rest_error);
  sink.norm = state.decision ? 1 : state.norm;
  sink.distance = sink.norm > 0 ? sink.error * sink.norm : state.absolute;
  sink.count = state.count;
  sink.precision = state.precision;
  sink.wide = state.wide;
  sink.explained = state.explained;
  sink.ends = {{state.trail}};
  sink.residual = state.residual;
  sink.has_dtypes_constant = state.has_dtypes_constant;
  return sink;
}

Sink whole_of(std::span<const Sink> gradients) {
  Sink whole;
  whole.reach = rules::Reach::kGradient;
  double on_tape = 0;
  for (const Sink& each : gradients) {
    whole.distance = std::hypot(whole.distance, each.distance);
    whole.norm = std::hypot(whole.norm, each.norm);
    whole.count += each.count;
    whole.precision = coarser(whole.precision, each.precision);
    whole.explained = std::max(whole.explained, each.explained);
    whole.has_dtypes_constant = whole.has_dtypes_constant || each.has_dtypes_constant;
    whole.parts.insert(whole.parts.end(), each.parts.begin(), each.parts.end());
    if (!each.parts.empty()) on_tape = std::hypot(on_tape, each.distance);
  }
  for (const Sink& each : gradients)
    whole.ends.push_back(
        {each.ends.front().link, whole.distance > 0 ? std::pow(each.distance / whole.distance, 2) : 0});
  whole.error = whole.distance > 0 ? std::min(whole.distance / whole.norm,
                                              static_cast<double>(std::numeric_limits<float>::max()))
                                   : 0;
  if (on_tape < rules::kMajority * whole.distance) whole.parts.clear();
  return whole;
}

void attach(Sink& sink, perturb::Twin& twin, const grad::Tape& tape, bool copies) {
  const std::shared_ptr<grad::Buffer> buffer = tape.buffer_of(twin);
  const c10::Storage storage(twin.real.lock());
  if (!buffer || !storage || !twin.values.defined() || twin.real_dtype == at::kFloat4_e2m1fn_x2) return;
  const at::Tensor real = compare::flat_view(storage, twin.real_dtype);
  if (real.numel() != twin.values.numel()) return;
  if (twin.checksum.has_gaps()) twin.catch_up(real);
  buffer->is_needed = buffer->is_needed || copies;
  const auto on_host = [&](const at::Tensor& each) {
    return each.to(at::kCPU, each.scalar_type(), /*non_blocking=*/false, copies);
  };
  const bool stays = !copies && sink.reach == rules::Reach::kGradient;
  sink.parts = {{{buffer, tape.end()},
                 stays ? real : on_host(real),
                 stays ? twin.values : perturb::Held(on_host(twin.values.read()))}};
}

void focus(Sink& sink, double limit) {
  if (sink.parts.size() != 1) return;
  Sink::Part& part = sink.parts.front();
  const at::Tensor wide = part.wide.get();
  // Of a storage that was written in part, the rest is exact.
  if (sink.count < part.wide.numel() && part.wide.is_floating_point())
    part.focus = part.real.to(part.wide.scalar_type()).ne(wide);
  const Distance all = distance_of(part.real, wide, part.focus);
  const double of_whole = all.of_whole().relative();
  if (all.rest.relative() > std::max(of_whole, limit)) {
    part.focus = wide.abs().lt(all.rest.bound);
  } else if (of_whole <= limit && !part.focus.defined() && rules::finite_error(all) > limit) {
    part.focus = worst_block_of(part.real, wide);
  }
  const Distance shown = part.focus.defined() ? distance_of(part.real, wide, part.focus) : all;
  std::tie(sink.distance, sink.norm, sink.count) = std::tie(shown.error, shown.reference, shown.count);
  sink.error =
      part.wide.is_floating_point()
          ? std::min(rules::finite_error(all), static_cast<double>(std::numeric_limits<float>::max()))
          : of_whole * of_whole;
}

void Replayed::add(const Sink::Part& part, const at::Tensor& values) {
  const at::Tensor twin = part.wide.read();
  const at::Tensor wide = intercept::converted(intercept::moved(values, twin.device()), twin.scalar_type());
  perturb::Memory::touch(part.real);
  const Distance to_wide = distance_of(wide, twin, part.focus);
  const Distance to_real = distance_of(part.real, wide, part.focus);
  from_wide = std::hypot(from_wide, to_wide.error);
  from_real = std::hypot(from_real, to_real.error);
  norm = std::hypot(norm, to_real.reference);
  if (part.bias != nullptr) {
    // A sample stands for all of its tensor.
    const rules::Sample replayed = *sample_of(wide);
    const double weight = std::sqrt(static_cast<double>(wide.numel()) / static_cast<double>(replayed.size()));
    if (replayed.size() == part.bias->size())
      along_bias += weight * (rules::dot(replayed, *part.bias) - rules::dot(*sample_of(twin), *part.bias));
  }
  not_finite += to_wide.non_finite.nan + to_wide.non_finite.infinite;
}

double Replayed::share_of(double distance) const {
  return (std::pow(from_wide / distance, 2) + 1 - std::pow(from_real / distance, 2)) / 2;
}

}  // namespace freebench::handlers
