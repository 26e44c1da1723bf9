#include "intercept/capture.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include "intercept/gpu_runtime.h"
#include "intercept/tensors.h"

namespace freebench::intercept {
namespace {

/// Asking about any other could make a context there.
thread_local c10::Device last_accelerator = c10::kCPU;

template <class Stream>
bool stream_is_capturing(const Stream& stream) {
  if (stream.device().is_cuda() && stream.id() == 0) return false;  // the default stream cannot be captured
  if constexpr (requires { stream.is_capturing(); }) {
    return stream.is_capturing();
  } else {  // an older torch cannot say, but the runtime that it has loaded can
    using Ask = int(void*, int*);
    if (!stream.device().is_cuda()) return false;
    static Ask* const of_rocm = loaded_function<Ask>("libc10_hip.so", "hipStreamIsCapturing");
    static Ask* const ask =
        of_rocm != nullptr ? of_rocm : loaded_function<Ask>("libcuda.so.1", "cuStreamIsCapturing");
    int status = 0;
    return ask != nullptr && ask(stream.native_handle(), &status) == 0 && status != 0;
  }
}

}  // namespace

bool is_capturing(c10::Device device) {
  return !device.is_cpu() &&
         stream_is_capturing(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

bool is_capturing() { return is_capturing(last_accelerator); }

bool is_captured(const Call& call) {
  for (const c10::IValue& value : call.values()) {
    // Asking for a stream would start a backend that the program has not, so a factory does not count.
    const c10::IValue& first =
        value.isList() && !value.toListRef().empty() ? value.toListRef().front() : value;
    if (!first.isTensor() || !first.toTensor().defined() || first.toTensor().is_cpu()) continue;
    const std::optional<Skip> skip = skip_reason(first.toTensor());
    if (!skip || skip == Skip::kComplex || skip == Skip::kFloat8)
      last_accelerator = first.toTensor().device();
  }
  return is_capturing();
}

}  // namespace freebench::intercept
