// Statistics of one run, in float64.
#include "compare/kernels/lanes.h"

namespace freebench::compare::FREEBENCH_VARIANT {
namespace {

/// For a multiple of kStride values. Returns false, and records nothing, unless they are all finite.
template <class T>
bool add_finite(const T* data, std::int64_t size, Moments& sums) {
  using Doubles = Packet<double>;
  using Own = std::conditional_t<sizeof(T) == sizeof(double), double, float>;
  constexpr std::int64_t kPackets = 4;  // to hide the latency of the additions
  constexpr std::int64_t kStep = kPackets * kLanes<double>;
  Packet<Own> max = load<Own>(data);
  Packet<Own> min = max;
  Doubles sum[kPackets]{};
  Doubles squares[kPackets]{};
  for (std::int64_t i = 0; i < size; i += kStep) {
    look_ahead<kStep>(data + i);
    for (std::int64_t j = 0; j < kStep; j += kLanes<Own>) {
      max = simd::pmax(max, load<Own>(data + i + j));
      min = simd::pmin(min, load<Own>(data + i + j));
    }
    for (std::int64_t j = 0; j < kPackets; ++j) {
      const Doubles x = load<double>(data + i + (j * kLanes<double>));
      sum[j] = simd::padd(sum[j], x);
      squares[j] = simd::pmadd(x, x, squares[j]);
    }
  }
  const auto total = [](const Doubles* parts) {
    return simd::predux(simd::padd(simd::padd(parts[0], parts[1]), simd::padd(parts[2], parts[3])));
  };
  if (__builtin_isfinite(total(squares)) == 0) return false;
  sums.max = larger(sums.max, simd::predux_max(max));
  sums.min = smaller(sums.min, simd::predux_min(min));
  sums.sum += total(sum);
  sums.squares += total(squares);
  return true;
}

void add_one(double x, Moments& sums) {
  if (__builtin_isnan(x) != 0) {
    ++sums.nans;
  } else if (__builtin_isinf(x) != 0) {
    ++(x > 0 ? sums.above : sums.below);
  } else {
    sums.max = larger(sums.max, x);
    sums.min = smaller(sums.min, x);
    sums.sum += x;
    sums.squares += x * x;
  }
}

}  // namespace

void moments(Run run, std::int64_t count, Moments& sums) {
  constexpr std::int64_t kSpan = 8 * kBlock;
  with_type(run, [&](const auto* data) {
    for (std::int64_t offset = 0; offset < count; offset += kSpan) {
      const std::int64_t size = count - offset < kSpan ? count - offset : kSpan;
      const std::int64_t whole = size / kStride * kStride;
      const std::int64_t done = whole > 0 && add_finite(data + offset, whole, sums) ? whole : 0;
      for (std::int64_t i = done; i < size; ++i) add_one(value_of(data[offset + i]), sums);
    }
  });
}

void distribution(Run run, std::int64_t count, Distribution& sums) {
  alignas(64) double block[kBlock];
  for (std::int64_t offset = 0; offset < count; offset += kBlock) {
    const std::int64_t size = block_size(count - offset);
    with_type(run, [&](const auto* data) {
      for (std::int64_t i = 0; i < size; ++i) block[i] = value_of(data[offset + i]);
    });
    const Eigen::Map<const Eigen::ArrayXd> x(block, size);
    sums.zeros += (x == 0).count();
    for (std::int64_t i = 0; i < sums.bound_count; ++i) sums.at_most[i] += (x <= sums.bounds[i]).count();
    if (sums.directions == nullptr) continue;
    Eigen::Map<Eigen::ArrayX<char>>(sums.directions, size) = (x > 0).cast<char>();
    sums.directions += size;
  }
}

}  // namespace freebench::compare::FREEBENCH_VARIANT
