// Starts the kernels of kernels.cu on a kind of device.
#pragma once

#include <ATen/core/Tensor.h>
#include <freebench/export.h>

#include <span>
#include <string>

namespace freebench::compare::cuda {

struct Launch {
  const char* kernel;
  const void* arguments;
  std::int64_t warps;                   ///< that it has work for
  std::span<const at::Tensor> tensors;  ///< those that it reads, and last the one that it writes
};

/// Queues it on the current stream of its tensors' device. Throws c10::NotImplementedError for a device that
/// is not meant to have the kernels.
using Launcher = void (*)(const Launch&);

/// For the simulated accelerator of the tests; CUDA has its own from the start.
FREEBENCH_API void set_launcher(c10::DeviceType type, Launcher launcher);
/// Null if there is none.
Launcher launcher_for(c10::DeviceType type);

/// The kernels as a cubin for an architecture such as 90, by the NVRTC that a CUDA torch brings. It needs no
/// GPU. Throws std::runtime_error.
std::string compile(int architecture);

}  // namespace freebench::compare::cuda
