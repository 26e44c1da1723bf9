// What a twin remembers, so that a quantiser can be recognised.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "common/label.h"
#include "intercept/replay.h"

namespace freebench::perturb {

/// What the last few calls have rounded or clamped away, in case they turn out to be a quantiser.
struct PendingRounding {
  at::Tensor of_real;  ///< both are flat like the twin's values, and give back the earlier ones when added
  at::Tensor of_twin;
  bool is_rounded = false;
  bool is_floored = false;
  std::optional<std::pair<double, double>> bounds;
  Label clamped_at;
  int age = 0;  ///< in calls
  std::vector<std::shared_ptr<intercept::PassThrough>> calls;
};

struct Lineage {
  enum class Role : std::uint8_t {
    kData,
    kRange,          ///< a maximum or a minimum, or what was computed from one: a scale, or a zero point
    kScaled,         ///< data that has been multiplied or divided
    kScaledByRange,  ///< by a range
    kLevels,         ///< quantised, and not yet scaled back; its twin is not rounded
  };
  Role role = Role::kData;
  bool is_shifted = false;     ///< since it was scaled, as by a zero point
  bool has_own_scale = false;  ///< by a tensor, as a calibration gives; pixels are scaled by a number
  at::Tensor scale;            ///< the range by which it was divided
  std::shared_ptr<const PendingRounding> pending;
};

}  // namespace freebench::perturb
