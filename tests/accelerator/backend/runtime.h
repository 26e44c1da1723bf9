// A simulated accelerator. Its memory is the host's and its kernels run at once, but it keeps the books of a
// real one: launches, waits, memory, and which stream may know of which work.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <array>
#include <functional>
#include <map>
#include <mutex>
#include <set>

namespace simulated {

inline constexpr c10::DeviceType kType = c10::kPrivateUse1;
inline constexpr c10::DispatchKey kKey = c10::DispatchKey::PrivateUse1;

/// Each device lacks or has something. simulated.py names them.
enum Model : std::uint8_t { kPlain, kWithoutFloat64, kWithFusedKernel, kWithBrokenKernel, kModels };

inline constexpr std::size_t kStreams = 4;
/// For each stream, the last of its launches that is known to have finished.
using Clock = std::array<std::int64_t, kStreams>;

/// One allocation.
struct Block {
  c10::Storage host;
  std::int64_t bytes = 0;
  c10::StreamId home = 0;
  Clock written{};
  Clock used{};
  std::set<c10::StreamId> recorded;
};

struct Runtime {
  std::recursive_mutex mutex;
  /// Counters and switches, by the names that simulated.py documents.
  std::map<std::string, std::int64_t> numbers{{"capacity", std::int64_t{8} << 30}};
  std::array<Clock, kStreams> clocks{};
  Clock host{};
  std::vector<std::function<void()>> copies_to_host;  ///< that have not arrived yet
};

Runtime& runtime();
void count(const char* name);
std::int64_t number(const char* name);

Block& block_of(const c10::Storage& storage);
c10::DataPtr adopt(c10::Storage host, c10::Device device);
c10::Allocator* allocator();

/// Counts a race for each tensor that another stream may still be using.
void launch(at::TensorList read, at::TensorList written);
/// The host waits for the current stream.
void wait();

/// The CPU generator behind one of this backend's; by default, behind that of the device.
at::Generator on_host(const std::optional<at::Generator>& generator);

}  // namespace simulated
