#include "perturb/references/grouped_mm.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "intercept/references.h"

namespace freebench::perturb {

at::Tensor grouped_mm(const at::Tensor& a, const at::Tensor& b, const std::optional<at::Tensor>& ends,
                      const at::Tensor& rest) {
  if (a.dim() == 3 && b.dim() == 3) return a.bmm(b);
  const at::Tensor on_host =
      ends.value().cpu().to(at::kLong).contiguous();  // NOLINT(bugprone-unchecked-optional-access)
  std::vector<at::Tensor> products;
  std::int64_t first = 0;
  for (const std::int64_t last : std::span(on_host.const_data_ptr<std::int64_t>(), on_host.numel())) {
    const auto group = std::ssize(products);
    const at::Tensor left = a.dim() == 3 ? a[group] : a.slice(b.dim() == 3 ? 0 : 1, first, last);
    products.push_back(left.mm(b.dim() == 3 ? b[group] : b.slice(a.dim() == 3 ? 1 : 0, first, last)));
    first = last;
  }
  if (a.dim() == b.dim()) return at::stack(products);
  const std::int64_t dim = a.dim() == 3 ? 1 : 0;
  const at::Tensor whole = rest.defined() ? rest : a.new_zeros({}).expand({a.size(-2), b.size(-1)});
  products.push_back(whole.slice(dim, first).to(a.options()));
  return at::cat(products, dim);
}

namespace {

const bool kGroupedMm = intercept::add_reference({"aten::_grouped_mm"}, [](const ReferenceCall& call) {
  const at::Tensor rest = call.results.empty() ? at::Tensor() : call.results[0];
  return std::vector<c10::IValue>{grouped_mm(call["self"].toTensor(), call["mat2"].toTensor(),
                                             call["offs"].toOptional<at::Tensor>(), rest)};
});

}  // namespace
}  // namespace freebench::perturb
