#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include <cstring>
#include <random>

#include "perturb/memory/host_pool.h"
#include "perturb/memory/residue.h"

namespace freebench::perturb {
namespace {

at::Tensor values_of_many_sizes(std::int64_t count, int seed) {
  at::Generator chance = at::detail::createCPUGenerator(seed);
  return at::randn({count}, chance).mul_(at::randn({count}, chance).mul_(3).exp_());
}

TEST(Residue, GivesBackNearlyAllOfTheErrorAndInventsNone) {
  for (const std::int64_t count : {1, 63, 64, 1000, 200'001}) {
    const at::Tensor twin = values_of_many_sizes(count, static_cast<int>(count));
    const at::Tensor real = twin.to(at::kBFloat16);
    const std::optional<Residue> residue = Residue::between(real, twin, 0.01);
    if (!residue) FAIL() << count;
    const at::Tensor restored = twin.new_empty({count});
    residue->restore(real, restored);
    const at::Tensor error = twin.sub(real).abs_();
    const at::Tensor left = twin.sub(restored).abs_();
    EXPECT_LE(left.norm().item<double>(), 0.02 * error.norm().item<double>());
    EXPECT_TRUE(left.le(error.add(twin.abs(), 0x1p-23)).all().item<bool>());
    EXPECT_LE(residue->bytes.numel(), (count + 63) * 17 / 16);
  }
}

TEST(Residue, IsRefusedForATwinThatIsFarOffOrNotFinite) {
  const at::Tensor twin = values_of_many_sizes(1000, 0);
  EXPECT_FALSE(Residue::between(twin.mul(1.1).to(at::kBFloat16), twin, 0.01));
  for (const double odd : {HUGE_VAL, std::nan("")}) {
    const at::Tensor spoilt = twin.clone();
    spoilt[7].fill_(odd);
    EXPECT_FALSE(Residue::between(spoilt.to(at::kBFloat16), twin, 0.01));
    EXPECT_FALSE(Residue::between(twin.to(at::kBFloat16), spoilt, 0.01));
  }
}

TEST(HostPool, KeepsEveryByteAndItsLimitWhateverTheOrderOfUse) {
  constexpr std::int64_t kLimit = 1 << 20;
  const auto pool = std::make_shared<HostPool>(kLimit);
  std::mt19937 chance(0);  // NOLINT(*-msc*, *-random-generator-seed)
  std::vector<std::pair<void*, std::string>> blocks;
  for (int turn = 0; turn < 300; ++turn) {
    if (blocks.size() < 20) {
      const std::size_t size =
          HostPool::kLeastBytes + (chance() % (turn % 10 == 0 ? 2 * kLimit : kLimit / 8));
      const auto& [data, copy] = blocks.emplace_back(pool->allocate(static_cast<std::int64_t>(size)),
                                                     std::string(size, static_cast<char>(turn)));
      std::memcpy(data, copy.data(), size);
    }
    std::swap(blocks[chance() % blocks.size()], blocks.back());
    auto& [data, copy] = blocks.back();
    if (chance() % 2 == 0) pool->touch(data);
    ASSERT_EQ(std::memcmp(data, copy.data(), copy.size()), 0);
    static_cast<char*>(data)[turn] = copy[turn] = 'x';
    if (chance() % 3 > 0) continue;
    pool->release(data);
    blocks.pop_back();
  }
  EXPECT_LE(pool->most_resident(), kLimit);
  EXPECT_GT(pool->most_in_files(), kLimit);
  for (const auto& [data, copy] : blocks) pool->release(data);
  pool->trim();
  EXPECT_EQ(pool->bytes(), 0);
}

}  // namespace
}  // namespace freebench::perturb
