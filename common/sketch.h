// Note [Sketches]
// A sketch is a few random projections of a tensor. They are linear, so those of its shards add up to the
// same numbers however it is cut. Some weigh each value by its position in the whole tensor. The others weigh
// it by the weight that it belongs to, and so need no positions: they also serve where a program flattens or
// slices its weights by hand.
//
// A fingerprint is the least few hashes of a set of values, and serves where nothing is known of their
// places.
#pragma once

#include <freebench/export.h>

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace freebench {

/// Where a dense shard lies in its tensor.
struct ShardPlace {
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> whole;
  std::vector<std::int64_t> offsets;
};

struct Sketch {
  static constexpr std::size_t kBlocks = 8;

  std::array<double, kBlocks> by_key{};
  std::array<double, kBlocks> by_rows{};     ///< one for each block of the first dimension
  std::array<double, kBlocks> by_columns{};  ///< and of the others together, if there are any
  double squares = 0;
  std::int64_t not_finite = 0;  ///< these are left out of the rest
  std::uint64_t bits = 0;       ///< the sum of a hash of each value that is not zero, with its key
};

/// `keys` has one value for each, or none. Throws std::invalid_argument if the sizes do not agree.
FREEBENCH_API Sketch sketch_of(std::span<const double> values, std::span<const double> keys,
                               const ShardPlace& place);

struct Fingerprint {
  static constexpr std::size_t kSize = 32;
  static constexpr unsigned kBits = 52;

  std::vector<std::uint64_t> least;  ///< rising
  double sum = 0;                    ///< of the finite values, like the next
  double squares = 0;
};

/// Of the values, or of their runs of `row_length`. A value is known by its first ten digits.
FREEBENCH_API Fingerprint fingerprint_of(std::span<const double> values, std::size_t row_length = 1);

/// It is the same in any order, and adds up over parts.
std::uint64_t sum_of_hashes(std::span<const double> values);

}  // namespace freebench
