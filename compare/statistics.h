// Statistics of one tensor, in float64, from one pass over it.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <string>
#include <vector>

#include "compare/readout.h"
#include "compare/route.h"

namespace freebench::compare {

struct StatisticsWanted {
  std::span<const double> bounds;
  bool checksum = false;
  bool directions = false;
};

/// Over all values, so a NaN among them makes all four NaN.
struct Summary {
  double max = 0;
  double min = 0;
  double mean = 0;
  double norm = 0;
  Moments finite;
};

/// For a tensor of any real dtype. With a `readout`, what a device measures stays there until that is read.
Lazy<Summary> summary(const at::Tensor& tensor, Readout* readout = nullptr, Route route = default_route());

/// The CRC-32 of the tensor's bytes in row-major order; as in msprobe, bfloat16 counts as float32.
std::uint32_t crc_of(const at::Tensor& tensor);

struct Statistics {
  Summary summary;
  std::int64_t zeros = 0;
  std::vector<std::int64_t> at_most;  ///< per bound: the values that do not exceed it
  std::uint32_t checksum = 0;         ///< the CRC-32 of the values as float32, in row-major order
  std::string directions;             ///< one byte per value in that order: 1 where it is above zero
};

/// A tensor on another device is brought to the host a chunk at a time.
Statistics statistics(const at::Tensor& tensor, const StatisticsWanted& wanted,
                      Route route = default_route());

}  // namespace freebench::compare
