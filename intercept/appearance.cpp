#include "intercept/appearance.h"

#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

#include "common/skip.h"
#include "intercept/tensors.h"

namespace freebench::intercept {
namespace {

at::Tensor as_complex(const at::Tensor& pairs) {
  const at::ScalarType dtype = pairs.scalar_type();
  if (dtype != at::kHalf && dtype != at::kFloat && dtype != at::kDouble) throw Skipped{Skip::kNoKernel};
  const auto is_odd = [](std::int64_t stride) { return stride % 2 != 0; };
  const bool fits = pairs.stride(-1) == 1 && !is_odd(pairs.storage_offset()) &&
                    std::ranges::none_of(pairs.strides().slice(0, pairs.dim() - 1), is_odd);
  return at::view_as_complex(fits ? pairs : pairs.clone(at::MemoryFormat::Contiguous));
}

}  // namespace

Appearance::Appearance(const at::Tensor& tensor, bool is_packed) {
  if (!is_packed && !tensor.is_complex() && !tensor.is_neg()) return;
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number() ||
      skip_reason(tensor).value_or(Skip::kComplex) != Skip::kComplex)
    return;
  is_complex = tensor.is_complex();
  is_conjugate = tensor.is_conj();
  is_negative = tensor.is_neg();
  if (is_packed && tensor.is_floating_point() && tensor.dim() > 0 && tensor.is_contiguous())
    packed_as = tensor.scalar_type();
}

at::Tensor Appearance::removed_from(const at::Tensor& tensor) const {
  if (packed_as) return tensor.unsqueeze(-1).view(at::kByte);
  const at::Tensor positive = is_negative ? tensor._neg_view() : tensor;
  return is_complex ? at::view_as_real(is_conjugate ? positive.conj() : positive) : positive;
}

at::Tensor Appearance::given_to(const at::Tensor& plain) const {
  if (packed_as) return plain.view(*packed_as).squeeze(-1);
  const at::Tensor whole = is_complex ? as_complex(plain) : plain;
  const at::Tensor conjugated = is_conjugate ? whole.conj() : whole;
  return is_negative ? conjugated._neg_view() : conjugated;
}

}  // namespace freebench::intercept
