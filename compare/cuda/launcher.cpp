// Both libraries are opened at run time, so that one build serves a CPU torch and a CUDA one.
#include "compare/cuda/launcher.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <map>
#include <mutex>

#include "compare/cuda/arguments.h"
#include "cuda_text.h"

namespace freebench::compare::cuda {
namespace {

/// A C library whose functions return 0 for success.
class Library {
 public:
  explicit Library(const std::string& name) : handle_(dlopen(name.c_str(), RTLD_LAZY)) {
    if (handle_ == nullptr) throw std::runtime_error("cannot open " + name);
  }

  template <class... Arguments>
  void operator()(const char* name, Arguments... arguments) const {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(handle_, name));
    if (const int status = function != nullptr ? function(arguments...) : -1; status != 0)
      throw std::runtime_error(c10::str(name, " returned ", status));
  }

 private:
  void* handle_;
};

const Library& driver() {
  static const Library library("libcuda.so.1");
  return library;
}

struct Module {
  explicit Module(c10::DeviceIndex index) {
    int device = 0;
    driver()("cuDeviceGet", &device, int{index});
    driver()("cuDevicePrimaryCtxRetain", &context, device);
    const auto attribute = [&](int number) {
      int value = 0;
      driver()("cuDeviceGetAttribute", &value, number, device);
      return value;
    };
    constexpr int kMultiprocessors = 16;
    constexpr int kMajor = 75;
    constexpr int kMinor = 76;
    most_blocks = 4 * attribute(kMultiprocessors);
    driver()("cuCtxSetCurrent", context);
    driver()("cuModuleLoadData", &module, compile((10 * attribute(kMajor)) + attribute(kMinor)).c_str());
  }

  void* context = nullptr;  // the one that torch uses
  void* module = nullptr;
  int most_blocks = 0;
};

void launch_on_cuda(const Launch& launch) {
  TORCH_CHECK_NOT_IMPLEMENTED(!at::detail::getCUDAHooks().hasROCM(), "the kernels are for CUDA");
  const c10::Device device = launch.tensors.back().device();
  const c10::DeviceGuard current(device);
  static std::mutex mutex;
  static std::map<c10::DeviceIndex, Module> modules;
  std::unique_lock lock(mutex);
  const Module& loaded = modules.try_emplace(device.index(), device.index()).first->second;
  lock.unlock();

  driver()("cuCtxSetCurrent", loaded.context);  // autograd's threads may have none yet
  void* function = nullptr;
  driver()("cuModuleGetFunction", &function, loaded.module, launch.kernel);
  const auto blocks = static_cast<unsigned>(
      std::min<std::int64_t>(((launch.warps * kWarp) + kThreads - 1) / kThreads, loaded.most_blocks));
  void* stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle();
  const void* arguments = launch.arguments;
  driver()("cuLaunchKernel", function, blocks, 1U, 1U, unsigned{kThreads}, 1U, 1U, 0U, stream, &arguments,
           static_cast<void*>(nullptr));
}

std::map<c10::DeviceType, Launcher>& launchers() {
  static std::map<c10::DeviceType, Launcher> all{{c10::kCUDA, launch_on_cuda}};
  return all;
}

}  // namespace

void set_launcher(c10::DeviceType type, Launcher launcher) { launchers()[type] = launcher; }

Launcher launcher_for(c10::DeviceType type) {
  return launchers().contains(type) ? launchers().at(type) : nullptr;
}

std::string compile(int architecture) {
  static const Library nvrtc(c10::str("libnvrtc.so.", at::detail::getCUDAHooks().versionCUDART() / 1000));
  const std::array texts{kElementsText, kArgumentsText};
  const std::array names{"compare/elements.h", "compare/cuda/arguments.h"};
  const std::string target = c10::str("--gpu-architecture=sm_", architecture);
  const std::array options{target.c_str(), "--std=c++17"};
  void* program = nullptr;
  nvrtc("nvrtcCreateProgram", &program, kKernelsText, "kernels.cu", int{texts.size()}, texts.data(),
        names.data());
  nvrtc("nvrtcCompileProgram", program, int{options.size()}, options.data());
  std::size_t size = 0;
  nvrtc("nvrtcGetCUBINSize", program, &size);
  std::string cubin(size, '\0');
  nvrtc("nvrtcGetCUBIN", program, cubin.data());
  nvrtc("nvrtcDestroyProgram", &program);
  return cubin;
}

}  // namespace freebench::compare::cuda
