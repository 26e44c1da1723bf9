// Statistics of one tensor, in float64, from one pass over it.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <string>
#include <vector>

#include "compare/route.h"

namespace freebench::compare {

struct StatisticsWanted {
  std::span<const double> bounds;
  bool checksum = false;
  bool directions = false;
};

struct Statistics {
  double max = 0;  ///< NaN if any value is, like `min` and `norm`
  double min = 0;
  double norm = 0;
  std::int64_t zeros = 0;
  std::int64_t nans = 0;
  std::vector<std::int64_t> at_most;  ///< per bound: the values that do not exceed it
  std::uint32_t checksum = 0;         ///< the CRC-32 of the values as float32, in row-major order
  std::string directions;             ///< one byte per value in that order: 1 where it is above zero
};

/// A tensor on another device is brought to the host a chunk at a time.
Statistics statistics(const at::Tensor& tensor, const StatisticsWanted& wanted,
                      Route route = default_route());

}  // namespace freebench::compare
