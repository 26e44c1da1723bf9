#include "intercept/capture.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include "intercept/tensors.h"

namespace freebench::intercept {
namespace {

std::atomic<c10::DeviceType> last_accelerator = c10::kCPU;

template <class Stream>
bool stream_is_capturing(const Stream& stream) {
  if constexpr (requires { stream.is_capturing(); }) {
    return stream.is_capturing();
  } else {  // an older torch cannot say, but the CUDA driver that it has loaded can
    static const auto ask = [] {
      void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
      return reinterpret_cast<int (*)(void*, int*)>(driver != nullptr ? dlsym(driver, "cuStreamIsCapturing")
                                                                      : nullptr);
    }();
    int status = 0;
    const bool may_be =
        stream.device().is_cuda() && stream.id() != 0 && ask != nullptr;  // never the default stream
    return may_be && ask(stream.native_handle(), &status) == 0 && status != 0;
  }
}

}  // namespace

bool is_capturing(c10::Device device) {
  return !device.is_cpu() &&
         stream_is_capturing(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

bool is_capturing() {
  const c10::DeviceType type = last_accelerator.load(std::memory_order_relaxed);
  return type != c10::kCPU && is_capturing(c10::impl::VirtualGuardImpl(type).getDevice());
}

bool is_captured(const Call& call) {
  for (const c10::IValue& value : call.values()) {
    // Asking for a stream would start a backend that the program has not, so a factory does not count.
    if (!value.isTensor() || !value.toTensor().defined() || value.toTensor().is_cpu() ||
        value.toTensor().is_meta())
      continue;
    const at::Tensor& tensor = value.toTensor();
    if (!skip_reason(tensor)) last_accelerator.store(tensor.device().type(), std::memory_order_relaxed);
  }
  return is_capturing();
}

}  // namespace freebench::intercept
