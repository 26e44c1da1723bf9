#include "intercept/tf32.h"

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>

#include <cstdlib>
#include <string_view>

#include "intercept/gpu_runtime.h"

namespace freebench::intercept {
namespace {

bool has_tf32(c10::Device device) {
  const char* const forbidden = std::getenv("NVIDIA_TF32_OVERRIDE");
  if (forbidden != nullptr && std::string_view(forbidden) == "0") return false;
  if (!device.is_cuda()) return true;
  constexpr int kMajorCapability = 75;  // the driver's number for that attribute
  constexpr int kAmpere = 8;
  static auto* const ask = loaded_function<int(int*, int, int)>("libcuda.so.1", "cuDeviceGetAttribute");
  int major = 0;
  return ask == nullptr || ask(&major, kMajorCapability, device.index()) != 0 || major >= kAmpere;
}

/// The bits that TF32 keeps, and the rest.
std::pair<at::Tensor, at::Tensor> split(const at::Tensor& values) {
  constexpr int kDroppedBits = 13;
  const at::Tensor high = values.view(at::kInt).bitwise_and(-(1 << kDroppedBits)).view(at::kFloat);
  return {high, values.sub(high)};
}

/// Forward takes (input, weight, bias), and backward (gradient, input, weight). Each result is linear in the
/// first of these, and in one of the others.
void convolve_in_parts(const Operator& op, std::vector<c10::IValue>& stack) {
  const bool is_backward = op.returns_argument.size() > 1;
  std::array<std::vector<c10::IValue>, 2> corrections{stack, stack};
  for (std::size_t i = 0; i < (is_backward ? 3U : 2U); ++i) {
    const auto [high, low] = split(stack[i].toTensor());
    stack[i] = high;
    corrections[0][i] = i == 0 ? low : high;
    corrections[1][i] = i == 0 ? high : low;
  }
  if (!is_backward) corrections[0][2] = corrections[1][2] = c10::IValue();
  op.invoke(stack);
  for (std::vector<c10::IValue>& each : corrections) op.invoke(each);
  for (std::size_t i = 0; i < stack.size(); ++i) {
    if (!stack[i].isTensor() || !stack[i].toTensor().defined()) continue;
    const at::Tensor& correction = corrections[0][i].toTensor();
    if (i < 2) correction.add_(corrections[1][i].toTensor());  // the bias's gradient has only one factor
    stack[i].toTensor().add_(correction.nan_to_num_(0, 0, 0));
  }
}

}  // namespace

bool allows_tf32(const Operator& op, c10::Device device) {
  if (device.is_cpu() || device.is_mps()) return false;
  const auto is_on = [&](Family family, at::Float32Op kind) {
    const auto backend = device.is_xpu() ? at::Float32Backend::MKLDNN : at::Float32Backend::CUDA;
    return op.is(family) && at::globalContext().float32Precision(backend, kind) == at::Float32Precision::TF32;
  };
  return (is_on(Family::kMatrixProducts, at::Float32Op::MATMUL) ||
          is_on(Family::kConvolutions, at::Float32Op::CONV) ||
          is_on(Family::kRecurrent, at::Float32Op::RNN)) &&
         has_tf32(device);
}

bool always_allows_tf32(const Operator& op, c10::Device device) {
  if (!allows_tf32(op, device)) return false;
  if (op.is(Family::kAddsBias) || op.is(Family::kSplitsOperands)) return !op.overload.empty();
  return !op.is(Family::kMatrixProducts) || op.is(Family::kFusesActivation);
}

void invoke_without_tf32(const Operator& op, c10::Device device, std::vector<c10::IValue>& stack) {
  if (!allows_tf32(op, device) || (!op.is(Family::kAddsBias) && !op.is(Family::kSplitsOperands)) ||
      stack[1].toTensor().scalar_type() != at::kFloat)
    return op.invoke(stack);
  if (op.is(Family::kSplitsOperands)) return convolve_in_parts(op, stack);
  const at::Tensor product = stack[1].toTensor().mm(stack[2].toTensor());
  if (!stack[4].toScalar().equal(1)) product.mul_(stack[4].toScalar());
  if (!stack[3].toScalar().equal(0)) product.add_(stack[0].toTensor(), stack[3].toScalar());
  stack = {product};
}

}  // namespace freebench::intercept
