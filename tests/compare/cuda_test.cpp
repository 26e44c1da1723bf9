#include <ATen/detail/CUDAHooksInterface.h>

#include "compare/cuda/launcher.h"
#include "tests/support/testing.h"

namespace freebench::compare::cuda {
namespace {

TEST(Cuda, TheNvrtcThatTorchBringsCompilesTheKernels) {
  if (!at::detail::getCUDAHooks().hasCUDART()) GTEST_SKIP() << "this torch is for the CPU";
  const std::string cubin = compile(90);
  EXPECT_TRUE(cubin.starts_with("\177ELF"));
  for (const char* name : {"measure_float", "measure_double", "checksum"})
    EXPECT_THAT(cubin, testing::HasSubstr(name));
}

}  // namespace
}  // namespace freebench::compare::cuda
