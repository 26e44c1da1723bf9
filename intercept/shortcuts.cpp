// Boxing a call costs more than all else that the hook does with one that it lets pass.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_local_scalar_dense_ops.h>
#include <ATen/ops/add_ops.h>
#include <ATen/ops/addcdiv_ops.h>
#include <ATen/ops/addcmul_ops.h>
#include <ATen/ops/alias_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/cat_ops.h>
#include <ATen/ops/clone_ops.h>
#include <ATen/ops/contiguous_ops.h>
#include <ATen/ops/copy_ops.h>
#include <ATen/ops/detach_ops.h>
#include <ATen/ops/div_ops.h>
#include <ATen/ops/empty_ops.h>
#include <ATen/ops/expand_ops.h>
#include <ATen/ops/item_ops.h>
#include <ATen/ops/lerp_ops.h>
#include <ATen/ops/linear_ops.h>
#include <ATen/ops/matmul_ops.h>
#include <ATen/ops/mean_ops.h>
#include <ATen/ops/mm_ops.h>
#include <ATen/ops/mul_ops.h>
#include <ATen/ops/neg_ops.h>
#include <ATen/ops/permute_ops.h>
#include <ATen/ops/pow_ops.h>
#include <ATen/ops/reshape_ops.h>
#include <ATen/ops/rsqrt_ops.h>
#include <ATen/ops/select_ops.h>
#include <ATen/ops/slice_backward_ops.h>
#include <ATen/ops/slice_ops.h>
#include <ATen/ops/sqrt_ops.h>
#include <ATen/ops/squeeze_ops.h>
#include <ATen/ops/sub_ops.h>
#include <ATen/ops/sum_ops.h>
#include <ATen/ops/t_ops.h>
#include <ATen/ops/to_ops.h>
#include <ATen/ops/transpose_ops.h>
#include <ATen/ops/unsqueeze_ops.h>
#include <ATen/ops/view_ops.h>
#include <torch/library.h>

#include "intercept/dispatch_frame.h"

namespace freebench::intercept {
namespace {

template <class Op, class Signature = Op::schema>
struct Shortcut;

template <class Op, class Result, class... Arguments>
struct Shortcut<Op, Result(Arguments...)> {
  static Result call(c10::DispatchKeySet keys, Arguments... arguments) {
    static const c10::OperatorHandle handle =
        c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
    static const Operator& op = describe(handle);
    const DispatchFrame frame(op);
    if (!frame.is_wanted()) return Op::redispatch(keys & kBelowHook, std::forward<Arguments>(arguments)...);
    return c10::impl::BoxedKernelWrapper<Result(Arguments...)>::call(
        c10::BoxedKernel::makeFromFunction<&DispatchFrame::deliver>(), handle, keys,
        std::forward<Arguments>(arguments)...);
  }
};

std::string full_name(const std::string& name, const std::string& overload) {
  return overload.empty() ? name : name + '.' + overload;
}

template <class... Ops>
void register_each() {
  static auto* const library = new torch::Library(torch::Library::IMPL, "aten", kHookKey, __FILE__, __LINE__);
  (library->impl(full_name(Ops::name, Ops::overload_name).c_str(), TORCH_FN(Shortcut<Ops>::call)), ...);
}

}  // namespace

void register_shortcuts() {
  using namespace at::_ops;  // NOLINT(google-build-using-namespace)
  register_each<_local_scalar_dense, item, add_Tensor, add__Tensor, addcdiv_, addcmul_, alias, cat,
                at::_ops::clone, contiguous, copy_, detach, div_Tensor, div_Scalar, div__Tensor,
                empty_memory_format, expand, lerp__Scalar, linear, matmul, mean_dim, mm, bmm, mul_Tensor,
                mul_Scalar, mul__Tensor, neg, permute, pow_Tensor_Scalar, reshape, rsqrt, select_int,
                slice_Tensor, slice_backward, at::_ops::sqrt, squeeze_dim, sub_Tensor, sum_dim_IntList, t,
                to_dtype, to_dtype_layout, transpose_int, unsqueeze, view>();
}

}  // namespace freebench::intercept
