// Whether an accelerator computes a float32 product with TF32's ten bits, and how a wider run keeps it from
// that.
#pragma once

#include <ATen/core/ivalue.h>

#include "common/operator.h"

namespace freebench::intercept {

/// Backends from outside PyTorch are taken to follow CUDA's switches.
bool allows_tf32(const Operator& op, c10::Device device);

/// Whether it does so even under invoke_without_tf32, so that a wider run needs float64.
bool always_allows_tf32(const Operator& op, c10::Device device);

/// For float32 arguments, under a NoTF32Guard. cuDNN ignores that guard, and so does cuBLASLt before
/// torch 2.16. So a bias is added by itself, and a convolution is the sum of three whose operands TF32 holds
/// exactly.
void invoke_without_tf32(const Operator& op, c10::Device device, std::vector<c10::IValue>& stack);

}  // namespace freebench::intercept
