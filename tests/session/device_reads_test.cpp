// The path for accelerators, forced on the CPU. Reads are counted in the dispatcher, not by freebench.
#include <ATen/record_function.h>

#include <atomic>

#include "tests/support/testing.h"

namespace freebench {
namespace {

std::atomic<int> reads = 0;

/// Counts the operators that make the host wait for a device.
std::unique_ptr<at::ObserverContext> count_read(const at::RecordFunction& call) {
  const std::string name = call.name();
  const auto is_host = [](const c10::IValue& value) { return value.isDevice(); };
  const bool is_transfer = name == "aten::to" && std::string(call.overload_name()) == "dtype_layout" &&
                           std::ranges::any_of(call.inputs(), is_host);
  if (is_transfer || name == "aten::_local_scalar_dense" || name == "aten::equal" || name == "aten::nonzero")
    ++reads;
  return nullptr;
}

/// The route is chosen once for a process, so each test runs in a fresh one.
class DeviceReads : public test::InFolder, public testing::WithParamInterface<const char*> {
 protected:
  /// The reads in each of three steps, beyond those of torch's own kernels.
  std::vector<int> reads_with(int layers) {
    const at::Tensor x = at::randn({8, 16}).to(at::kBFloat16);
    const at::Tensor weight = (at::randn({16, 16}) / 4).to(at::kBFloat16).requires_grad_();
    const at::CallbackHandle counter =
        at::addThreadLocalCallback(at::RecordFunctionCallback(count_read).needsInputs(true));
    Session session(options(GetParam()));
    std::vector<int> counts;
    for (int step = 0; step < 3; ++step) {
      reads = 0;
      at::Tensor y = x;
      for (int layer = 0; layer < layers; ++layer) y = at::linear(y, weight).tanh().add(y).mul(y.gt(-1));
      y.square().sum().backward();
      weight.detach().add_(weight.grad().zero_());
      session.step();
      counts.push_back(reads);
    }
    at::removeCallback(counter);
    const Coverage coverage = session.finish().coverage;
    if (coverage.checked < 9L * layers || !coverage.failed.empty()) counts.clear();
    return counts;
  }

  [[noreturn]] void print_reads() {
    for (const int layers : {1, 6}) {
      const std::vector<int> counts = reads_with(layers);
      std::cerr << (counts.at(0) > layers ? "many" : "few") << ' ' << counts.at(1) << ' ' << counts.at(2)
                << ';';
    }
    std::filesystem::remove_all(folder());
    std::_Exit(0);
  }
};

TEST_P(DeviceReads, AreOnePerStepAfterTheFirst) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  setenv("FREEBENCH_KERNELS", "aten", 1);
  EXPECT_EXIT(print_reads(), testing::ExitedWithCode(0), "many 1 1;many 1 1;");
  unsetenv("FREEBENCH_KERNELS");
}

INSTANTIATE_TEST_SUITE_P(Layers, DeviceReads,
                         testing::Values("shadow", "improve_precision", "add_noise", "no_change"));

}  // namespace
}  // namespace freebench
