#include "rules/blame.h"

#include <random>

#include "tests/rules/subjects.h"

namespace freebench::rules::test {
namespace {

/// 30 modules of 20 lines, whose true shares only a replay tells.
class Layers {
 public:
  static constexpr int kLines = 20;
  static constexpr int kSites = 30 * kLines;

  Layers() : places_(kSites) {
    for (int i = 0; i < kSites; ++i) {
      places_[i].line = i % kLines;
      places_[i].module = std::to_string(i / kLines);
    }
  }

  Blame search(const std::function<double(int)>& estimate, const std::function<double(int)>& truth) {
    std::vector<SiteShare> estimates(kSites);
    for (int i = 0; i < kSites; ++i)
      estimates[i] = {std::make_shared<const Kernel>(Kernel{{.place = &places_[i]}}), estimate(i)};
    std::ranges::sort(estimates, std::greater(), &SiteShare::share);
    replays = 0;
    return find_blame(estimates, [&](const Sites& sites) {
      ++replays;
      double share = 0;
      for (const Place* each : sites) share += truth(static_cast<int>(each - places_.data()));
      return share;
    });
  }

  [[nodiscard]] Sites only(int site) const { return {&places_[site]}; }

  int replays = 0;

 private:
  std::vector<Place> places_;
};

std::function<double(int)> mostly_at(int site) {
  return [site](int i) { return (i == site ? 0.9 : 0) + (0.1 / Layers::kSites); };
}

TEST(Blame, TakesOneReplayWhereTheEstimateIsRight) {
  Layers layers;
  EXPECT_EQ(layers.search(mostly_at(77), mostly_at(77)).sites, layers.only(77));
  EXPECT_EQ(layers.replays, 1);
}

TEST(Blame, EndsAtTheSameSiteWhereTheEstimateIsWrong) {
  Layers layers;
  std::seed_seq seed{1};
  std::mt19937 chance(seed);
  for (int trial = 0; trial < 50; ++trial) {
    const auto guessed = static_cast<int>(chance() % Layers::kSites);
    const auto guilty = static_cast<int>(chance() % Layers::kSites);
    const Blame blame = layers.search(mostly_at(guessed), mostly_at(guilty));
    EXPECT_EQ(blame.sites, layers.only(guilty));
    EXPECT_NEAR(blame.shares.front().share, 0.9, 0.01);
    EXPECT_LE(layers.replays, 14);
  }
}

TEST(Blame, NamesALineThatAllModulesShare) {
  Layers layers;
  const Blame blame =
      layers.search(mostly_at(0), [](int i) { return i % Layers::kLines == 7 ? 1.0 / 30 : 0; });
  EXPECT_FALSE(blame.is_spread);
  for (const Place* each : blame.sites) EXPECT_EQ(each->line, 7);
}

TEST(Blame, SaysThatAnEvenErrorIsSpread) {
  Layers layers;
  const auto even = [](int) { return 1.0 / Layers::kSites; };
  EXPECT_TRUE(layers.search(even, even).is_spread);
  EXPECT_TRUE(layers.search(mostly_at(5), even).is_spread);
}

}  // namespace
}  // namespace freebench::rules::test
