#include "common/sketch.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <stdexcept>

namespace freebench {
namespace {

/// The last step of SplitMix64. Stored traces depend on it.
std::uint64_t mixed(std::uint64_t x) {
  x += 0x9E3779B97F4A7C15;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

std::uint64_t bits_of(double value) { return std::bit_cast<std::uint64_t>(value + 0.0); }  // -0 is 0

/// Its sign is random, and its size lies around 1, so that no value goes unweighed.
double weight_of(std::uint64_t hash) {
  constexpr double kRootOfMeanSquare = 1.0408329997330663;
  const double size = (0.5 + (static_cast<double>(hash >> 11) * 0x1p-53)) / kRootOfMeanSquare;
  return (hash & 8) != 0 ? size : -size;
}

struct Line {
  std::array<double, 2> weights;  // for the projections by rows, and by columns
  std::size_t block;
  std::uint64_t position;
};

/// For each position of the shard within the dimensions from `first` up to `last`.
std::vector<Line> lines_of(const ShardPlace& place, std::size_t first, std::size_t last) {
  std::vector<std::uint64_t> positions{0};
  std::uint64_t count = 1;
  for (std::size_t dim = first; dim < last; ++dim) {
    std::vector<std::uint64_t> longer;
    for (const std::uint64_t outer : positions) {
      for (std::int64_t i = 0; i < place.sizes[dim]; ++i)
        longer.push_back((outer * place.whole[dim]) + place.offsets[dim] + i);
    }
    positions = std::move(longer);
    count *= place.whole[dim];
  }
  std::vector<Line> lines;
  lines.reserve(positions.size());
  for (const std::uint64_t position : positions) {
    if (position >= count) throw std::invalid_argument("a shard lies outside its tensor");
    const std::uint64_t hash = mixed((2 * position) + first);
    lines.push_back(
        {{weight_of(hash), weight_of(mixed(hash))}, position * Sketch::kBlocks / count, position});
  }
  return lines;
}

}  // namespace

Sketch sketch_of(std::span<const double> values, std::span<const double> keys, const ShardPlace& place) {
  const std::size_t dims = place.sizes.size();
  const auto count =
      std::accumulate(place.sizes.begin(), place.sizes.end(), std::size_t{1}, std::multiplies());
  if (place.whole.size() != dims || place.offsets.size() != dims || values.size() != count ||
      (!keys.empty() && keys.size() != count))
    throw std::invalid_argument("the sizes of a sketch's tensors do not agree");
  Sketch sketch;
  if (count == 0) return sketch;
  const std::vector<Line> columns = lines_of(place, std::min<std::size_t>(dims, 1), dims);
  std::size_t next = 0;
  for (const Line& row : lines_of(place, 0, std::min<std::size_t>(dims, 1))) {
    double of_row = 0;
    for (const Line& column : columns) {
      const std::uint64_t key = mixed(keys.empty() ? 0 : bits_of(keys[next]));
      const double value = values[next++];
      if (value == 0) continue;
      sketch.bits += mixed(key ^ bits_of(value));
      if (!std::isfinite(value)) {
        ++sketch.not_finite;
        continue;
      }
      of_row += value * row.weights[0] * column.weights[0];
      sketch.by_columns.at(dims > 1 ? column.block : row.position % Sketch::kBlocks) +=
          value * row.weights[1] * column.weights[1];
      sketch.by_key.at(key % Sketch::kBlocks) += value * weight_of(key);
      sketch.squares += value * value;
    }
    sketch.by_rows.at(row.block) += of_row;
  }
  return sketch;
}

Fingerprint fingerprint_of(std::span<const double> values, std::size_t row_length) {
  constexpr unsigned kDroppedBits = 20;
  Fingerprint made;
  std::vector<std::uint64_t>& least = made.least;
  for (; row_length > 0 && values.size() >= row_length; values = values.subspan(row_length)) {
    std::uint64_t hash = 0;
    for (const double value : values.first(row_length)) {
      hash = mixed(hash ^ ((bits_of(value) + (std::uint64_t{1} << (kDroppedBits - 1))) >> kDroppedBits));
      made.sum += std::isfinite(value) ? value : 0;
      made.squares += std::isfinite(value) ? value * value : 0;
    }
    const auto short_hash = hash >> (64 - Fingerprint::kBits);
    if (least.size() == Fingerprint::kSize && short_hash >= least.back()) continue;
    const auto place = std::ranges::lower_bound(least, short_hash);
    if (place != least.end() && *place == short_hash) continue;
    least.insert(place, short_hash);
    if (least.size() > Fingerprint::kSize) least.pop_back();
  }
  return made;
}

std::uint64_t sum_of_hashes(std::span<const double> values) {
  std::uint64_t sum = 0;
  for (const double value : values) sum += mixed(bits_of(value));
  return sum;
}

}  // namespace freebench
