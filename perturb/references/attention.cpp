#include "perturb/references/attention.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>

#include "compare/device/traits.h"

namespace freebench::perturb {
namespace {

at::Tensor for_each_head(const at::Tensor& shared, std::int64_t heads) {
  return shared.size(1) == heads ? shared : shared.repeat_interleave(heads / shared.size(1), 1, heads);
}

at::Tensor summed_over_groups(const at::Tensor& gradient, std::int64_t heads) {
  return gradient.size(1) == heads ? gradient : gradient.unflatten(1, {heads, -1}).sum(2);
}

/// A row that sees no key has no weights.
at::Tensor weights_of(const at::Tensor& scores, const at::Tensor& log_sums) {
  return scores.sub(log_sums.masked_fill(log_sums.eq(-HUGE_VAL), 0).unsqueeze(-1)).exp();
}

}  // namespace

std::int64_t Attention::rows_at_once() const {
  constexpr std::int64_t kLeast = 1 << 20;
  const std::int64_t most_scores = std::max<std::int64_t>(
      query.numel() / 2, query.is_cpu() ? kLeast : std::min(kLeast, compare::scratch_bytes / 16));
  return std::max<std::int64_t>(
      most_scores / std::max<std::int64_t>(query.size(0) * query.size(1) * key.size(2), 1), 1);
}

at::Tensor Attention::scores(const at::Tensor& keys, std::int64_t first, std::int64_t last) const {
  at::Tensor all = query.slice(2, first, last).mul(scale).matmul(keys.mT());
  if (bias.defined())
    all = all.add(
        bias.expand({query.size(0), query.size(1), query.size(2), key.size(2)}).slice(2, first, last));
  if (!left && !right) return all;
  const std::int64_t diagonal = first + (is_from_the_end ? key.size(2) - query.size(2) : 0);
  const at::Tensor is_seen = all.new_ones({all.size(2), all.size(3)}, at::kBool);
  if (right) is_seen.tril_(diagonal + *right);
  if (left) is_seen.triu_(diagonal - *left);
  return all.where(is_seen, -HUGE_VAL);
}

std::array<at::Tensor, 2> Attention::forward() const {
  const at::Tensor keys = for_each_head(key, query.size(1));
  const at::Tensor values = for_each_head(value, query.size(1));
  std::vector<at::Tensor> outputs;
  std::vector<at::Tensor> log_sums;
  for (std::int64_t first = 0; first == 0 || first < query.size(2); first += rows_at_once()) {
    const at::Tensor all = scores(keys, first, first + rows_at_once());
    const at::Tensor is_empty = log_sums.emplace_back(all.logsumexp(-1)).eq(-HUGE_VAL).unsqueeze(-1);
    outputs.push_back(all.masked_fill(is_empty, 0).softmax(-1).matmul(values).masked_fill(is_empty, 0));
  }
  return {at::cat(outputs, 2), at::cat(log_sums, 2)};
}

at::Tensor Attention::largest_scores() const {
  const c10::NoGradGuard statistic;
  const at::Tensor keys = for_each_head(key, query.size(1));
  if (keys.size(2) == 0) return query.new_full(query.sizes().slice(0, 3), -HUGE_VAL);
  std::vector<at::Tensor> largest;
  for (std::int64_t first = 0; first == 0 || first < query.size(2); first += rows_at_once())
    largest.push_back(scores(keys, first, first + rows_at_once()).amax(-1));
  return at::cat(largest, 2);
}

std::array<at::Tensor, 4> Attention::backward(const at::Tensor& gradient, const at::Tensor& output,
                                              const at::Tensor& log_sums, bool with_bias) const {
  const at::Tensor keys = for_each_head(key, query.size(1));
  const at::Tensor values = for_each_head(value, query.size(1));
  std::vector<at::Tensor> of_query;
  std::vector<at::Tensor> of_bias;
  at::Tensor of_keys = at::zeros_like(keys);
  at::Tensor of_values = at::zeros_like(values);
  for (std::int64_t first = 0; first == 0 || first < query.size(2); first += rows_at_once()) {
    const auto rows = [&](const at::Tensor& tensor) {
      return tensor.slice(2, first, first + rows_at_once());
    };
    const at::Tensor all = scores(keys, first, first + rows_at_once());
    at::Tensor own_log_sums = rows(log_sums);
    if (c10::GradMode::is_enabled()) {  // a statistic has no derivative of its own
      const at::Tensor again = all.logsumexp(-1);
      own_log_sums = own_log_sums.add(again.sub(again.detach()).nan_to_num(0));
    }
    const at::Tensor weights = weights_of(all, own_log_sums);
    const at::Tensor of_scores = rows(gradient)
                                     .matmul(values.mT())
                                     .sub(rows(gradient).mul(rows(output)).sum(-1, /*keepdim=*/true))
                                     .mul(weights);
    of_values = of_values.add(weights.mT().matmul(rows(gradient)));
    of_keys = of_keys.add(of_scores.mT().matmul(rows(query)), scale);
    of_query.push_back(of_scores.matmul(keys).mul(scale));
    if (with_bias) of_bias.push_back(of_scores);
  }
  return {at::cat(of_query, 2), summed_over_groups(of_keys, key.size(1)),
          summed_over_groups(of_values, value.size(1)),
          with_bias ? at::cat(of_bias, 2).sum_to_size(bias.sizes()) : at::Tensor()};
}

}  // namespace freebench::perturb
