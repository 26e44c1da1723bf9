// How far one training step is from the same step run wide.
#pragma once

#include <ATen/core/Tensor.h>
#include <freebench/export.h>

#include <string_view>
#include <vector>

namespace freebench {

/// What a step leaves behind. Entries correspond by position between two runs; any may be undefined.
struct StepValues {
  std::vector<at::Tensor> outputs;  ///< the loss among them
  std::vector<at::Tensor> gradients;
  std::vector<at::Tensor> weights_before;
  std::vector<at::Tensor> weights_after;
  std::vector<std::int64_t> gradient_sizes;  ///< their numbers of values, if some gradients are `condensed`
};

/// Each is that of the worst tensor; infinite where the runs differ in a NaN, an infinity or a shape.
struct Deviation {
  double outputs = 0;    ///< relative L2 error
  double gradients = 0;  ///< the same, but on the scale of all gradients for one that is next to nothing
  double updates = 0;    ///< the share of the wide run's update that is missing
  bool identical = true;
  bool absorbs = false;    ///< so much of an update is missing that it is a finding
  double all_outputs = 0;  ///< of the outputs as one vector, as a report states it
};

/// A copy on the host that can stand in for a gradient or a weight. A large one becomes a few thousand sums
/// with fixed random signs, which keep every L2 distance to within about 2%, and every NaN.
FREEBENCH_API at::Tensor condensed(const at::Tensor& tensor);

FREEBENCH_API Deviation deviation(const StepValues& actual, const StepValues& wide);

/// The deviation that ordinary rounding in a dtype such as "bfloat16" stays within: 16 roundings, and 0.1% at
/// least.
FREEBENCH_API double ordinary_deviation(std::string_view dtype);

}  // namespace freebench
