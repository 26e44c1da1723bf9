// Extra runs, on a sample of calls, for the faults that a twin shares with its tensor.
#pragma once

#include <ATen/core/Generator.h>

#include <map>
#include <optional>
#include <span>
#include <tuple>

#include "grad/saver.h"
#include "shadow/trace.h"

namespace freebench::shadow {

/// Chooses the 1st, 4th, 16th, ... call of an operator at a line.
class Sampler {
 public:
  bool chooses(const intercept::Operator& op, const Label& label);

 private:
  std::map<std::tuple<const intercept::Operator*, Stage, int, std::string_view>, std::uint64_t> calls_;
};

/// `tensors` with each floating input moved by a few roundings of its dtype, and each written one copied.
std::vector<at::Tensor> with_noise(const intercept::Replay& replay, std::span<const at::Tensor> tensors);

/// One direction gives only a rough measure, so smaller errors are not reported.
inline constexpr double kLeastSlopeError = 0.01;

/// The error of a call's float64 vjp against a central difference along one random direction, relative to the
/// terms of either. Nothing if the call is not smooth or not measurable there.
std::optional<double> slope_error(const grad::SavedCall& call, std::span<const at::Tensor> cotangents);

}  // namespace freebench::shadow
