// The simulated accelerator's kernels are the CPU's, on the same memory.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace simulated {

/// A CPU tensor that shares the memory of one on the device.
at::Tensor host_view(const at::Tensor& tensor);

/// Runs `work` on host views of a call's arguments, as one launch, and moves its results to the device.
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack, c10::function_ref<void()> work);

/// What an accelerator's kernel does otherwise than the CPU's. It changes the host views of the arguments.
void apply_quirks(const c10::FunctionSchema& schema, std::span<c10::IValue> arguments);

}  // namespace simulated
