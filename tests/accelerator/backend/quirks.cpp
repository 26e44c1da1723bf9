// What sets CUDA's kernels apart from the CPU's, as far as freebench must know it.
#include <ATen/ATen.h>
#include <ATen/SDPBackend.h>
#include <ATen/autocast_mode.h>
#include <ATen/native/transformers/attention.h>
#include <fnmatch.h>
#include <torch/library.h>

#include "tests/accelerator/backend/operators.h"
#include "tests/accelerator/backend/runtime.h"

namespace simulated {
namespace {

bool fits(const std::string& name, const char* glob) {
  return fnmatch(glob, name.c_str(), FNM_EXTMATCH) == 0;
}

bool is_tf32(at::Float32Op kind) {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, kind) == at::Float32Precision::TF32 &&
         std::getenv("NVIDIA_TF32_OVERRIDE") == nullptr;
}

/// Its mask depends on the dtype, and it takes no generator.
std::tuple<at::Tensor, at::Tensor> native_dropout(const at::Tensor& input, double rate,
                                                  std::optional<bool> trains) {
  if (trains == false) rate = 0;
  const at::Tensor mask = at::rand_like(input).ge(rate);
  return {input.mul(mask).mul_(rate < 1 ? 1 / (1 - rate) : 0), mask};
}

std::int64_t choose_attention(const at::Tensor& query, const at::Tensor& /*key*/, const at::Tensor& /*value*/,
                              const std::optional<at::Tensor>& mask, double dropout, bool /*is_causal*/,
                              std::optional<double> /*scale*/, bool /*groups*/) {
  const bool is_fused =
      query.itemsize() == 2 && query.dim() == 4 && dropout == 0 && !(mask && mask->requires_grad());
  return static_cast<std::int64_t>(is_fused ? at::SDPBackend::overrideable : at::SDPBackend::math);
}

void attention(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  run_on_host(op, stack, [&] {
    const std::vector<c10::IValue> given = torch::jit::pop(*stack, 8);
    TORCH_CHECK(given[0].toTensor().itemsize() == 2, "fused attention is for 16 bits");
    const auto [output, log_sums] = at::_scaled_dot_product_flash_attention_for_cpu(
        given[0].toTensor(), given[1].toTensor(), given[2].toTensor(), 0, given[5].toBool(),
        given[3].toOptional<at::Tensor>(), given[7].toOptional<double>());
    torch::jit::push(*stack, output, log_sums, at::Tensor(), at::Tensor(), 0, 0, at::zeros({}, at::kLong),
                     at::zeros({}, at::kLong), at::Tensor());
  });
}

/// Like cuDNN's, it does not look at its dtypes.
void attention_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  run_on_host(op, stack, [&] {
    const std::vector<c10::IValue> given = torch::jit::pop(*stack, 17);
    const auto tensor = [&](std::size_t i) { return given[i].toTensor(); };
    if (tensor(1).itemsize() != 2) count("misreads");
    const auto [query, key, value] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
        tensor(0), tensor(1), tensor(2), tensor(3), tensor(6), tensor(7), 0, given[13].toBool(),
        tensor(4).defined() ? std::optional(tensor(4)) : std::nullopt, given[16].toOptional<double>());
    torch::jit::push(*stack, query, key, value, at::Tensor());
  });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_attention);
  library.impl("native_dropout", native_dropout);
  library.impl("_fused_sdp_choice", choose_attention);
  library.impl("_scaled_dot_product_fused_attention_overrideable",
               torch::CppFunction::makeFromBoxedFunction<&attention>());
  library.impl("_scaled_dot_product_fused_attention_overrideable_backward",
               torch::CppFunction::makeFromBoxedFunction<&attention_backward>());
}

template <bool kLowers>
void autocast(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastPrivateUse1);
  const at::ScalarType dtype = kLowers ? at::autocast::get_autocast_dtype(kType) : at::kFloat;
  for (c10::IValue& value : std::span(*stack).last(op.schema().arguments().size())) {
    if (value.isTensor()) value = at::autocast::cached_cast(dtype, value.toTensor(), kType);
  }
  op.callBoxed(stack);
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  for (const char* name : {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv1d", "conv2d",
                           "conv_transpose2d.input", "scaled_dot_product_attention", "_thnn_fused_lstm_cell"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&autocast<true>>());
  for (const char* name : {"layer_norm", "group_norm", "softmax.int", "log_softmax.int", "exp", "log",
                           "rsqrt", "pow.Tensor_Scalar", "sum", "sum.dim_IntList", "cumsum", "nll_loss",
                           "nll_loss2d", "mse_loss", "binary_cross_entropy_with_logits"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&autocast<false>>());
}

}  // namespace

void apply_quirks(const c10::FunctionSchema& schema, std::span<c10::IValue> arguments) {
  const std::string& name = schema.name();
  // A product with a bias goes to cuBLASLt, which ignores the guard before torch 2.16.
  const bool is_guarded = at::NoTF32Guard::should_disable_tf32() &&
                          !(name == "aten::addmm" && arguments[0].toTensor().dim() == 1);
  const bool rounds =
      (fits(name, "aten::?(add|b|baddb)mm") && is_tf32(at::Float32Op::MATMUL) && !is_guarded) ||
      (fits(name, "aten::convolution*") && is_tf32(at::Float32Op::CONV));
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    const at::Tensor first = arguments[i].isTensor() ? arguments[i].toTensor()
                             : arguments[i].isTensorList() && !arguments[i].toListRef().empty()
                                 ? arguments[i].toListRef()[0].toTensor()
                                 : at::Tensor();
    if (!first.defined()) continue;
    if (fits(name, "aten::_fused_*") && fits(argument.name(), "@(state_steps|grad_scale|found_inf|lr)") &&
        first.scalar_type() != at::kFloat)
      count("misreads");
    if (rounds && first.scalar_type() == at::kFloat && !argument.is_out() && argument.name() != "bias")
      arguments[i] = first.view(at::kInt).add(1 << 12).bitwise_and_(-(1 << 13)).view(at::kFloat);
  }
  // Atomic additions come in any order.
  if (static bool is_reversed = false; name == "aten::index_add" && number("unordered") != 0 &&
                                       arguments[0].toTensor().itemsize() == 2 &&
                                       std::exchange(is_reversed, !is_reversed)) {
    arguments[2] = arguments[2].toTensor().flip(0);
    arguments[3] = arguments[3].toTensor().flip(arguments[1].toInt());
  }
}

}  // namespace simulated
