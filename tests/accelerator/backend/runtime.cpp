#include "tests/accelerator/backend/runtime.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace simulated {
namespace {

thread_local c10::DeviceIndex current_device = 0;
thread_local c10::StreamId current_stream = 0;

void learn(Clock& clock, const Clock& from) {
  for (std::size_t i = 0; i < kStreams; ++i) clock.at(i) = std::max(clock.at(i), from.at(i));
}

bool knows(const Clock& clock, const Clock& work) {
  return std::ranges::equal(clock, work, std::greater_equal());
}

void wait_for(const Clock& clock) {
  const std::scoped_lock lock(runtime().mutex);
  TORCH_CHECK(number("capturing") == 0, "the host may not wait while a graph is captured");
  count("waits");
  learn(runtime().host, clock);
  for (const auto& copy : std::exchange(runtime().copies_to_host, {})) copy();
}

/// As in torch's caching allocator, the block's own stream may use it again at once.
void release(void* context) {
  const std::unique_ptr<Block> block(static_cast<Block*>(context));
  const std::scoped_lock lock(runtime().mutex);
  runtime().numbers["allocated"] -= block->bytes;
  learn(runtime().clocks.at(block->home), runtime().host);
  for (const c10::StreamId stream : block->recorded) block->used.at(stream) = 0;
  if (!knows(runtime().clocks.at(block->home), block->used)) count("races");
}

class Allocator final : public c10::DeviceAllocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    c10::Storage host(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator(), /*resizable=*/true);
    if (bytes > 0) std::memset(host.mutable_data(), 0xFF, bytes);  // NaN in every floating dtype
    return adopt(std::move(host), {kType, current_device});
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    const std::scoped_lock lock(runtime().mutex);
    static_cast<Block*>(data.get_context())->recorded.insert(stream.id());
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*device*/) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = number("allocated");
    stats.allocated_bytes[0].peak = stats.reserved_bytes[0].current = number("peak");
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {}
  void resetPeakStats(c10::DeviceIndex /*device*/) override {
    const std::scoped_lock lock(runtime().mutex);
    runtime().numbers["peak"] = number("allocated");
  }
  /// All that was ever in use stays in the cache.
  std::pair<std::size_t, std::size_t> getMemoryInfo(c10::DeviceIndex /*device*/) override {
    return {number("capacity") - number("peak"), number("capacity")};
  }
};

struct Event {
  Clock clock;
  std::int64_t launches;
};

class Guard final : public c10::impl::DeviceGuardImplInterface {
  [[nodiscard]] c10::DeviceType type() const override { return kType; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override { return kModels; }
  [[nodiscard]] c10::Device getDevice() const override { return {kType, current_device}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  [[nodiscard]] c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }
  [[nodiscard]] c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::UNSAFE, device, current_stream);
  }
  [[nodiscard]] c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  [[nodiscard]] c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    static c10::StreamId made = 0;
    return c10::Stream(c10::Stream::UNSAFE, device, 1 + (made++ % (kStreams - 1)));
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream stream) const override {
    return c10::Stream(c10::Stream::UNSAFE, stream.device(), std::exchange(current_stream, stream.id()));
  }
  // NOLINTNEXTLINE(*-override): not in every torch
  [[nodiscard]] bool isStreamCapturing(const c10::Stream& /*stream*/) const {
    count("capture_queries");
    return number("capturing") != 0;
  }
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    const std::scoped_lock lock(runtime().mutex);
    destroyEvent(*event, 0);
    *event = new Event{runtime().clocks.at(stream.id()), number("launches")};
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    const std::scoped_lock lock(runtime().mutex);
    if (event != nullptr) learn(runtime().clocks.at(stream.id()), static_cast<Event*>(event)->clock);
  }
  /// The device lags one launch behind the host.
  bool queryEvent(void* event) const override {
    const std::scoped_lock lock(runtime().mutex);
    if (event != nullptr && static_cast<Event*>(event)->launches == number("launches")) return false;
    for (const auto& copy : std::exchange(runtime().copies_to_host, {})) copy();
    return true;
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) wait_for(static_cast<Event*>(event)->clock);
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    wait_for(runtime().clocks.at(stream.id()));
  }
  void synchronizeDevice(c10::DeviceIndex /*device*/) const override {
    Clock all{};
    for (const Clock& each : runtime().clocks) learn(all, each);
    wait_for(all);
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    c10::getDeviceAllocator(kType)->recordStream(data, stream);
  }
};

class Generator final : public c10::GeneratorImpl {
 public:
  Generator(at::Generator held, bool is_default)
      : c10::GeneratorImpl({kType, 0}, c10::DispatchKeySet(kKey)),
        host(std::move(held)),
        is_default_(is_default) {}

  at::Generator host;

 private:
  /// On CUDA either of these two also makes cuDNN seed its RNNs' dropout anew.
  void set_current_seed(std::uint64_t seed) override {
    if (is_default_) count("reseeds");
    host.set_current_seed(seed);
  }
  void set_state(const c10::TensorImpl& state) override {
    if (is_default_) count("reseeds");
    host.unsafeGetGeneratorImpl()->set_state(state);
  }
  void set_offset(std::uint64_t offset) override { host.set_offset(offset); }
  [[nodiscard]] std::uint64_t get_offset() const override { return host.get_offset(); }
  [[nodiscard]] std::uint64_t current_seed() const override { return host.current_seed(); }
  std::uint64_t seed() override { return host.seed(); }
  [[nodiscard]] c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  [[nodiscard]] GeneratorImpl* clone_impl() const override {
    return new Generator(host.clone(), /*is_default=*/false);
  }

  bool is_default_;
};

struct Hooks final : at::PrivateUse1HooksInterface {
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  [[nodiscard]] c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  [[nodiscard]] const at::Generator& getDefaultGenerator(c10::DeviceIndex /*device*/) const override {
    static const at::Generator generator =
        at::make_generator<Generator>(at::detail::createCPUGenerator(), true);
    return generator;
  }
  [[nodiscard]] at::Generator getNewGenerator(c10::DeviceIndex /*device*/) const override {
    return at::make_generator<Generator>(at::detail::createCPUGenerator(), false);
  }
};

const bool kIsRegistered = [] {
  c10::SetAllocator(kType, allocator());
  c10::impl::DeviceGuardImplRegistrar(kType, new Guard);  // NOLINT(bugprone-unused-raii)
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

}  // namespace

Runtime& runtime() {
  static auto* const instance = new Runtime;
  return *instance;
}

void count(const char* name) {
  const std::scoped_lock lock(runtime().mutex);
  ++runtime().numbers[name];
}

std::int64_t number(const char* name) {
  const std::scoped_lock lock(runtime().mutex);
  return runtime().numbers[name];
}

c10::Allocator* allocator() {
  static auto* const instance = new Allocator;
  return instance;
}

Block& block_of(const c10::Storage& storage) {
  return *static_cast<Block*>(storage.data_ptr().get_context());
}

c10::DataPtr adopt(c10::Storage host, c10::Device device) {
  const std::scoped_lock lock(runtime().mutex);
  const auto bytes = static_cast<std::int64_t>(host.nbytes());
  TORCH_CHECK_WITH(OutOfMemoryError, number("allocated") + bytes <= number("capacity"),
                   "the device is out of memory");
  runtime().numbers["peak"] = std::max(number("peak"), runtime().numbers["allocated"] += bytes);
  void* data = host.mutable_data();
  return {data, new Block{.host = std::move(host), .bytes = bytes, .home = current_stream}, release, device};
}

void launch(at::TensorList read, at::TensorList written) {
  const std::scoped_lock lock(runtime().mutex);
  count("launches");
  Clock& clock = runtime().clocks.at(current_stream);
  learn(clock, runtime().host);
  const std::int64_t now = ++clock.at(current_stream);
  for (const bool writes : {false, true}) {
    for (const at::Tensor& tensor : writes ? written : read) {
      if (tensor.is_cpu()) continue;
      Block& block = block_of(tensor.storage());
      if (!knows(clock, writes ? block.used : block.written)) count("races");
      block.used.at(current_stream) = now;
      if (writes) block.written.at(current_stream) = now;
    }
  }
}

void wait() { wait_for(runtime().clocks.at(current_stream)); }

at::Generator on_host(const std::optional<at::Generator>& generator) {
  const bool is_given = generator && generator->defined();
  TORCH_CHECK(!is_given || generator->device().type() == kType, "expected a generator of the device");
  return (is_given ? *generator : at::detail::getPrivateUse1Hooks().getDefaultGenerator(0))
      .get<Generator>()
      ->host;
}

extern "C" __attribute__((visibility("default"))) void simulated_seed(std::uint64_t seed) {
  at::Generator(at::detail::getPrivateUse1Hooks().getDefaultGenerator(0)).set_current_seed(seed);
}

extern "C" __attribute__((visibility("default"))) void simulated_generator_state(void* bytes, int is_new) {
  at::Generator generator = at::detail::getPrivateUse1Hooks().getDefaultGenerator(0);
  const at::Tensor state = generator.get_state();
  if (is_new == 0) return void(std::memcpy(bytes, state.const_data_ptr(), state.nbytes()));
  std::memcpy(state.data_ptr(), bytes, state.nbytes());
  generator.set_state(state);
}

extern "C" __attribute__((visibility("default"))) std::int64_t* simulated_number(const char* name) {
  const std::scoped_lock lock(runtime().mutex);
  return &runtime().numbers[name];
}

}  // namespace simulated
