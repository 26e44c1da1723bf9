#include "handlers/agreement/batch_invariance.h"

#include <ATen/ops/arange.h>

#include "compare/measures.h"
#include "compare/precision.h"

namespace freebench::handlers {
namespace {

/// The first operand that has the dimensions which differ, or all such.
std::vector<at::Tensor> resized(std::vector<at::Tensor> operands, at::IntArrayRef from, at::IntArrayRef to,
                                bool only_first) {
  for (at::Tensor& each : operands) {
    const at::Tensor before = each;
    for (std::int64_t dim = 0; each.dim() >= std::ssize(from) && dim < std::ssize(from); ++dim) {
      if (from[dim] != to[dim] && each.size(dim) == from[dim])
        each = each.index_select(dim,
                                 at::arange(to[dim], each.options().dtype(at::kLong)).remainder_(from[dim]));
    }
    if (only_first && !each.is_same(before)) break;
  }
  return operands;
}

at::Tensor common_part(at::Tensor tensor, at::IntArrayRef other) {
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) tensor = tensor.slice(dim, 0, other[dim]);
  return tensor;
}

}  // namespace

bool depends_on_batch(const intercept::Replay& replay, const perturb::TwinRun& run,
                      const perturb::ResultPair& result, at::IntArrayRef other_shape) {
  const at::IntArrayRef shape = result.actual.sizes();
  std::vector<at::Tensor> real;
  std::ranges::transform(replay.operands(), std::back_inserter(real), &intercept::Operand::tensor);
  // An index might then lie outside its tensor, and a launch has its sizes fixed.
  if (replay.op().writes || replay.op().is(Family::kOpaque) || shape.size() != other_shape.size() ||
      shape == other_shape || !std::ranges::all_of(real, &at::Tensor::is_floating_point))
    return false;
  // A custom kernel may trust its operands to fit each other, so it gets other sizes only if it has one.
  if (replay.op().custom && real.size() > 1) return false;
  for (const bool only_first : {true, false}) {
    try {
      const at::Tensor wide =
          replay.run(resized(run.wide, shape, other_shape, only_first), {.widen_to = run.dtype}).at(0);
      if (wide.sizes() != other_shape) continue;
      const double apart =
          compare::distance(common_part(wide, shape), common_part(result.reference, other_shape)).relative();
      if (apart > std::sqrt(compare::precision_of(run.dtype).roundoff))
        continue;  // its rows depend on each other
      const at::Tensor again = replay.run(resized(real, shape, other_shape, only_first), {}).at(0);
      return !common_part(again, shape).equal(common_part(result.actual, other_shape));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): these sizes do not go together
    } catch (const Skipped&) {
      break;
    }
  }
  return false;
}

}  // namespace freebench::handlers
