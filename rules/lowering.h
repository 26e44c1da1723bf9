// Chooses the modules to lower.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <tuple>
#include <vector>

namespace freebench::rules {

struct Candidate {
  double error;  ///< if it alone is lowered
  double work;
};

/// The roundings of different modules are independent, so their errors add as squares.
inline double joint_error(std::span<const Candidate> all, std::span<const std::size_t> chosen) {
  double error = 0;
  for (const std::size_t i : chosen) error = std::hypot(error, all[i].error);
  return error;
}

/// The most work for the least squared error comes first.
inline std::vector<std::size_t> lowering_order(std::span<const Candidate> all) {
  std::vector<std::size_t> order(all.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {},
                    [&](std::size_t i) { return std::pair(all[i].error * all[i].error / all[i].work, i); });
  return order;
}

/// A knapsack: it takes all that fit in that order. One large module may be worth more than those, so each
/// that was left out is tried first.
inline std::vector<std::size_t> choose_lowered(std::span<const Candidate> all, double tolerance) {
  const std::vector<std::size_t> order = lowering_order(all);
  std::vector<std::size_t> best;
  double most = 0;
  for (const std::size_t first : order) {
    std::vector<std::size_t> chosen;
    double left = tolerance * tolerance;
    double work = 0;
    const auto take = [&](std::size_t i) {
      if (!(all[i].error * all[i].error <= left)) return;
      left -= all[i].error * all[i].error;
      work += all[i].work;
      chosen.push_back(i);
    };
    take(first);
    for (const std::size_t i : order) {
      if (i != first) take(i);
    }
    if (work > most * (1 + 1e-9)) std::tie(best, most) = std::pair(std::move(chosen), work);
  }
  std::ranges::sort(best);
  return best;
}

}  // namespace freebench::rules
