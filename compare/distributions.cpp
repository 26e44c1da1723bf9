#include "compare/distributions.h"

#include <cmath>

namespace freebench::compare {

double mean_kl(const at::Tensor& actual, const at::Tensor& exact) {
  constexpr std::int64_t kRowsAtOnce = 64;
  if (actual.sizes() != exact.sizes()) return HUGE_VAL;
  const auto in_parts = [](const at::Tensor& logits) {
    return logits.reshape({-1, logits.size(-1)}).split(kRowsAtOnce);
  };
  const std::vector<at::Tensor> ours = in_parts(actual);
  const std::vector<at::Tensor> theirs = in_parts(exact);
  double sum = 0;
  double rows = 0;
  for (std::size_t i = 0; i < ours.size(); ++i) {
    const at::Tensor log_p = theirs[i].cpu().log_softmax(-1, at::kDouble);
    const at::Tensor p = log_p.exp();
    sum += log_p.sub(ours[i].cpu().log_softmax(-1, at::kDouble))
               .mul_(p)
               .masked_fill_(p.eq(0), 0)
               .sum()
               .item<double>();
    rows += static_cast<double>(p.size(0));
  }
  return std::isnan(sum) ? HUGE_VAL : sum / rows;
}

at::Tensor kl_probe(const at::Tensor& logits, const at::Tensor& signs) {
  const at::Tensor p = logits.detach().softmax(-1, at::kFloat);
  const at::Tensor spread = p.sqrt().mul_(signs);
  const double rows = static_cast<double>(p.numel()) / static_cast<double>(p.size(-1));
  return spread.sub(p.mul(spread.sum(-1, /*keepdim=*/true)))
      .div_(std::sqrt(2 * rows))
      .to(logits.scalar_type());
}

}  // namespace freebench::compare
