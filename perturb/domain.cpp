#include "perturb/domain.h"

#include <ATen/ops/_unique.h>
#include <ATen/ops/bucketize.h>

#include "compare/precision.h"

namespace freebench::perturb {

at::Tensor in_float64_on_host(const at::Tensor& tensor) {
  return tensor.detach().cpu().to(at::kDouble, /*non_blocking=*/false, /*copy=*/true,
                                  at::MemoryFormat::Contiguous);
}

Domain::Domain(const at::Tensor& given, double reach) : options_(given.options()), reach_(reach) {
  const Precision* precision = compare::find_precision(given.scalar_type());
  is_fixed_ = given.numel() == 0 || given.layout() != at::kStrided ||
              (precision == nullptr && !c10::isIntegralType(given.scalar_type(), /*includeBool=*/true));
  if (is_fixed_) return;
  given_ = in_float64_on_host(given);
  const bool is_mask = given_.eq(0).logical_or_(given_.eq(1)).all().item<bool>();
  const at::Tensor members = std::get<0>(at::_unique(given_));
  if (precision == nullptr && !is_mask) {
    const bool rises = given.dim() == 1 && given_.diff().ge(0).all().item<bool>();
    is_fixed_ = rises || given_.abs().max().item<double>() >= 0x1p53;
  }
  masked_ = precision != nullptr ? given_.abs().lt(precision->largest).logical_not_() : given_.isnan();
  const bool has_two_levels =
      members.numel() == 2 && given.numel() > 2 && !members.isnan().any().item<bool>();
  if (is_mask || precision == nullptr || has_two_levels) {
    members_ = is_mask ? given_.new_ones({2}).cumsum(0).sub_(1) : members;
    low_ = members_.min().item<double>();
    high_ = members_.max().item<double>();
    if (is_mask && given.dim() > 1 && given.size(-1) > 1 && given_.sum(-1).eq(1).all().item<bool>())
      form_ = Form::kSumsToOne;
    return;
  }
  const at::Tensor plain = given_.masked_fill(masked_, 0);
  const auto least = plain.min().item<double>();
  const auto most = plain.max().item<double>();
  const double end = least >= 0 && most <= 1 ? 1 : precision->largest;
  const double size = std::min(end, reach * std::max(-least, most));
  low_ = least >= 0 ? 0 : -size;
  high_ = most <= 0 ? 0 : size;
  form_ = form_of_given();
}

Domain::Form Domain::form_of_given() const {
  if (given_.dim() == 0 || given_.size(-1) < 2) return Form::kFree;
  const double tolerance =
      16 * std::max(compare::precision_of(options_.dtype().toScalarType()).roundoff, kFloat32.roundoff);
  const auto is_one = [&](const at::Tensor& each) {
    return each.sub(1).abs_().max().item<double>() <= tolerance;
  };
  if (low_ == 0 && is_one(given_.sum(-1))) return Form::kSumsToOne;
  if (high_ == 0 && is_one(given_.exp().sum(-1))) return Form::kLogarithmsOfThat;
  if (is_one(given_.square().sum(-1))) return Form::kUnitLength;
  const bool is_square = given_.dim() > 1 && given_.size(-1) == given_.size(-2);
  return is_square && given_.allclose(given_.mT(), tolerance, 0) ? Form::kSymmetric : Form::kFree;
}

at::Tensor Domain::in_form(const at::Tensor& values) const {
  const auto divided = [&](const at::Tensor& sizes) { return values.div(sizes).where(sizes.gt(0), given_); };
  switch (form_) {
    case Form::kSumsToOne:
      return divided(values.sum(-1, /*keepdim=*/true));
    case Form::kLogarithmsOfThat:
      return values.log_softmax(-1);
    case Form::kUnitLength:
      return divided(values.square().sum(-1, /*keepdim=*/true).sqrt_());
    case Form::kSymmetric:
      return values.where(values.ne(given_), values.mT())
          .triu()
          .add_(values.where(values.ne(given_), values.mT()).triu(1).mT());
    case Form::kFree:
      break;
  }
  return values;
}

at::Tensor Domain::nearest(const at::Tensor& values) const {
  const at::Tensor within = values.where(values.isnan().logical_not_(), given_).clamp_(low_, high_);
  if (is_discrete()) {
    const at::Tensor members = members_.take(at::bucketize(within.contiguous(), members_));
    return (form_ == Form::kFree ? members : members.where(members.sum(-1, true).eq(1), given_)).to(options_);
  }
  // A vector that its form has taken out of reach stays as it was.
  const at::Tensor formed = in_form(given_.where(masked_, within));
  const at::Tensor fits = formed.ge(low_).logical_and_(formed.le(high_)).logical_or_(masked_);
  return formed.where(form_ == Form::kFree ? fits : fits.all(-1, /*keepdim=*/true), given_).to(options_);
}

}  // namespace freebench::perturb
