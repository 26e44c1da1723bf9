#include "grad/narrow_updates.h"

#include <cmath>

#include "compare/precision.h"
#include "intercept/internal_ops_guard.h"
#include "rules/thresholds.h"

namespace freebench::grad {
namespace {

/// Of a large tensor, values at even distances.
at::Tensor sample_of(const at::Tensor& tensor) {
  constexpr std::int64_t kMost = 65521;
  const at::Tensor flat = tensor.detach().reshape(-1);
  return flat.slice(0, 0, flat.numel(), (flat.numel() / kMost) | 1).cpu().to(at::kDouble);
}

at::Tensor rounded(const at::Tensor& values, at::ScalarType dtype) {
  return values.to(dtype).to(at::kDouble);
}

/// The share of `wanted` that is missing from `made`.
double shortfall(const at::Tensor& made, const at::Tensor& wanted) {
  const auto size = wanted.dot(wanted).item<double>();
  return size > 0 ? 1 - (made.dot(wanted).item<double>() / size) : 0;
}

double lost_when_added(const at::Tensor& values, const at::Tensor& change, at::ScalarType dtype) {
  return shortfall(rounded(values.add(change), dtype).sub(values), change);
}

}  // namespace

UpdateNeed need_of_weight(const at::Tensor& before, const at::Tensor& after) {
  const intercept::InternalOpsGuard internal;
  const at::ScalarType dtype = before.scalar_type();
  const at::Tensor values = sample_of(before);
  const at::Tensor change = sample_of(after).sub(values);
  const at::Tensor later = change.div(rules::kLaterUpdates);
  const auto size = values.norm().item<double>();
  const auto step = change.norm().item<double>();
  // Float32 loses decays that nobody misses.
  if (step <= rules::kToleratedRoundings * kFloat32.roundoff * size) return {.is_at_risk = true};
  const double lost = lost_when_added(values, change, dtype);
  // A residual is some part of a rounding of its weight.
  const at::Tensor residual = rounded(values.mul(compare::precision_of(dtype).roundoff / 3), at::kBFloat16);
  return {.is_absorbed = lost > rules::kAbsorbedShare,
          .is_at_risk =
              size <= step || std::max(lost, lost_when_added(values, later, dtype)) > rules::kHarmfulLoss,
          .needs_float32 = lost_when_added(residual, later, at::kBFloat16) > rules::kHarmfulLoss};
}

bool state_needs_float32(const at::Tensor& state, const at::Tensor& next, at::ScalarType dtype) {
  const intercept::InternalOpsGuard internal;
  const at::Tensor values = sample_of(state);
  const at::Tensor narrow = rounded(values, dtype);
  // Each value counts alike, since an optimizer may divide by the smallest.
  const auto error = narrow.sub(values).div_(values).abs_().nan_to_num_(0, 1).mean().item<double>();
  return error > compare::precision_of(dtype).roundoff ||
         lost_when_added(narrow, sample_of(next).sub(values), dtype) > rules::kAbsorbedShare;
}

at::Tensor round_and_keep_rest(const at::Tensor& weight, const at::Tensor& wide, at::ScalarType kept) {
  weight.copy_(wide);
  return wide.sub(weight).nan_to_num_(0, 0, 0).to(kept);
}

void round_stochastically(const at::Tensor& weight, const at::Tensor& wide, const at::Tensor& uniform) {
  const at::Tensor rest = round_and_keep_rest(weight, wide, at::kFloat);
  const at::Tensor other = weight.nextafter(rest.sign().mul_(HUGE_VAL).to(weight.scalar_type()));
  const at::Tensor probability =
      rest.div(other.to(at::kFloat).sub_(weight));  // NaN where nothing was dropped
  weight.copy_(other.where(uniform.lt(probability), weight));
}

}  // namespace freebench::grad
