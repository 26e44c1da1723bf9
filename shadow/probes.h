// Extra runs, on a sample of calls, for the faults that a twin shares with its tensor.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/util/hash.h>

#include <map>
#include <optional>
#include <span>
#include <tuple>
#include <unordered_map>

#include "grad/saver.h"
#include "shadow/trace.h"

namespace freebench::shadow {

/// Chooses the 1st, 4th, 16th, ... call of an operator at a line.
class Sampler {
 public:
  bool chooses(const intercept::Operator& op, const Label& label);

  /// From now on it chooses no more than this many. A call that is due stays due.
  void allow(std::int64_t calls) { allowance_ = calls; }

 private:
  struct Count {
    std::int64_t calls = 0;
    std::int64_t due = 1;
  };
  using Site = std::tuple<const intercept::Operator*, bool, const Place*>;

  std::map<std::tuple<const intercept::Operator*, Stage, int, std::string_view>, Count> by_line_;
  std::unordered_map<Site, Count*, c10::hash<Site>> by_site_;  // so that a known call compares no text
  std::int64_t allowance_ = std::numeric_limits<std::int64_t>::max();
};

/// `tensors` with each floating input moved by a few roundings of its dtype, and each written one copied.
std::vector<at::Tensor> with_noise(const intercept::Replay& replay, std::span<const at::Tensor> tensors);

/// One direction gives only a rough measure, so smaller errors are not reported.
inline constexpr double kLeastSlopeError = 0.01;

/// The error of a call's float64 vjp against a central difference along one random direction, relative to the
/// terms of either. Nothing if the call is not smooth or not measurable there.
std::optional<double> slope_error(const grad::SavedCall& call, std::span<const at::Tensor> cotangents);

}  // namespace freebench::shadow
