// For the extra runs, on a sample of calls, that find the faults which a twin shares with its tensor.
#pragma once

#include <c10/util/hash.h>
#include <freebench/options.h>

#include <map>
#include <unordered_map>

#include "common/label.h"
#include "intercept/replay.h"

namespace freebench::perturb {

/// Chooses the 1st, 4th, 16th, ... call of an operator at a line.
class Sampler {
 public:
  explicit Sampler(const Options& options) : is_limited_(options.budget.value > 0) {}

  bool chooses(const Operator& op, const Label& label);

  void end_step() { chosen_ = 0; }

 private:
  struct Count {
    std::int64_t calls = 0;
    std::int64_t due = 1;
  };
  using Site = std::tuple<const Operator*, bool, const Place*>;

  std::map<std::tuple<const Operator*, Stage, int, std::string_view>, Count> by_line_;
  std::unordered_map<Site, Count*, c10::hash<Site>> by_site_;  // so that a known call compares no text
  bool is_limited_;
  int chosen_ = 0;  // in this step
};

/// `tensors` with each floating input moved by a few roundings of its dtype, and each written one copied.
std::vector<at::Tensor> with_noise(const intercept::Replay& replay, std::span<const at::Tensor> tensors);

/// Uniform in (-1, 1), the same in every run, and from a generator of its own.
at::Tensor noise_like(const at::Tensor& tensor, std::uint64_t seed);

}  // namespace freebench::perturb
