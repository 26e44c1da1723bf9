// Whether an accelerator computes a float32 product with TF32's ten bits.
#pragma once

#include <ATen/Context.h>

#include "common/operator.h"

namespace freebench::intercept {

/// Backends from outside PyTorch are taken to follow CUDA's switches.
inline bool allows_tf32(const Operator& op, c10::Device device) {
  if (device.is_cpu() || device.is_mps()) return false;
  const auto is_on = [&](Family family, at::Float32Op kind) {
    const auto backend = device.is_xpu() ? at::Float32Backend::MKLDNN : at::Float32Backend::CUDA;
    return op.is(family) && at::globalContext().float32Precision(backend, kind) == at::Float32Precision::TF32;
  };
  return is_on(Family::kMatrixProducts, at::Float32Op::MATMUL) ||
         is_on(Family::kConvolutions, at::Float32Op::CONV) || is_on(Family::kRecurrent, at::Float32Op::RNN);
}

/// Whether it does so in a wider run too. cuDNN obeys only the switch of the whole process, which is the
/// program's.
inline bool always_allows_tf32(const Operator& op, c10::Device device) {
  return !op.is(Family::kMatrixProducts) && allows_tf32(op, device);
}

}  // namespace freebench::intercept
