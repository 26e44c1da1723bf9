// Note [One source, several instruction sets]
// The build compiles this file once per instruction set. An inline function emitted by two of those objects
// would be merged by the linker, and AVX-512 code could then run on a CPU without it. So the build renames
// the Eigen namespace per variant, everything here has internal linkage, and no function template of the
// standard library is called.
#include "compare/kernels.h"

#include <Eigen/Core>

namespace freebench::compare {
namespace {

namespace simd = Eigen::internal;

template <class T>
using Packet = simd::packet_traits<T>::type;
template <class T>
constexpr std::int64_t kLanes = simd::packet_traits<T>::size;

/// Every kernel steps through a block by a divisor of this many elements.
constexpr std::int64_t kStride = 32;

constexpr double larger(double a, double b) { return a < b ? b : a; }
constexpr std::int64_t block_size(std::int64_t left) { return left < kBlock ? left : kBlock; }
constexpr std::int64_t padded(std::int64_t count) { return (count + kStride - 1) / kStride * kStride; }

template <class From, class To>
void convert(const From* __restrict from, std::int64_t count, To* __restrict to) {
  for (std::int64_t i = 0; i < count; ++i) to[i] = static_cast<To>(from[i]);
}

template <class From, class To>
void convert_16_bits(const From* from, std::int64_t count, To* to) {
  std::int64_t i = 0;
#ifdef EIGEN_VECTORIZE_AVX
  for (; i + kLanes<float> <= count; i += kLanes<float>) {
    alignas(64) float lanes[kLanes<float>];
    simd::pstore(lanes, simd::pcast<Packet<From>, Packet<float>>(simd::ploadu<Packet<From>>(from + i)));
    convert(lanes, kLanes<float>, to + i);
  }
#endif
  for (; i < count; ++i) to[i] = static_cast<float>(from[i]);
}

/// Up to kBlock elements of a run as T, followed by zeros up to a multiple of kStride. Zeros move no measure.
template <class T>
class Block {
 public:
  Block(Run run, std::int64_t offset, std::int64_t count) {
    constexpr Element kOwn = sizeof(T) == sizeof(float) ? Element::kFloat32 : Element::kFloat64;
    if (run.element == kOwn && count == padded(count)) {
      data_ = static_cast<const T*>(run.data) + offset;
      return;
    }
    switch (run.element) {
      case Element::kFloat16:
        convert_16_bits(static_cast<const Eigen::half*>(run.data) + offset, count, scratch_);
        break;
      case Element::kBFloat16:
        convert_16_bits(static_cast<const Eigen::bfloat16*>(run.data) + offset, count, scratch_);
        break;
      case Element::kFloat32:
        convert(static_cast<const float*>(run.data) + offset, count, scratch_);
        break;
      case Element::kFloat64:
        convert(static_cast<const double*>(run.data) + offset, count, scratch_);
        break;
    }
    for (std::int64_t i = count; i < padded(count); ++i) scratch_[i] = 0;
  }

  [[nodiscard]] const T* data() const { return data_; }
  [[nodiscard]] Packet<T> packet(std::int64_t i) const { return simd::ploadu<Packet<T>>(data_ + i); }

  /// Counts the pairs that are not both finite, and zeroes them in both blocks.
  friend void set_aside(Block& actual, Block& reference, std::int64_t count, NonFinite& counts) {
    for (std::int64_t i = 0; i < count; ++i) {
      const T a = actual.data_[i];
      const T r = reference.data_[i];
      const bool a_nan = __builtin_isnan(a) != 0;
      const bool r_nan = __builtin_isnan(r) != 0;
      const bool a_infinite = __builtin_isinf(a) != 0;
      const bool a_finite = __builtin_isfinite(a) != 0;
      const bool r_finite = __builtin_isfinite(r) != 0;
      counts.nan += a_nan && !r_nan ? 1 : 0;
      counts.shared_nan += a_nan && r_nan ? 1 : 0;
      counts.infinite += a_infinite && a != r ? 1 : 0;
      counts.shared_infinite += a_infinite && a == r ? 1 : 0;
      counts.reference_only += a_finite && !r_finite ? 1 : 0;
      actual.scratch_[i] = a_finite && r_finite ? a : 0;
      reference.scratch_[i] = a_finite && r_finite ? r : 0;
    }
    actual.data_ = actual.scratch_;
    reference.data_ = reference.scratch_;
  }

 private:
  alignas(64) T scratch_[kBlock];
  const T* data_ = scratch_;
};

/// Drives a measure over all pairs. `measure(a, r, n, trusted)` assumes finite values; it returns false and
/// records nothing if it met others, unless `trusted`. Such a block is cleaned and measured again.
template <class T, class Measure>
void for_each_block(Run actual, Run reference, std::int64_t count, NonFinite& counts, Measure measure) {
  for (std::int64_t offset = 0; offset < count; offset += kBlock) {
    const std::int64_t size = block_size(count - offset);
    Block<T> a(actual, offset, size);
    Block<T> r(reference, offset, size);
    if (measure(a, r, padded(size), false)) continue;
    set_aside(a, r, padded(size), counts);
    measure(a, r, padded(size), true);
  }
}

template <class T>
void ratio_as(Run actual, Run reference, std::int64_t count, double floor, RatioSums& sums) {
  const Packet<T> zero = simd::pset1<Packet<T>>(0);
  const Packet<T> least = simd::pset1<Packet<T>>(static_cast<T>(floor));
  Packet<T> all_excess = zero;
  Packet<T> all_product = zero;
  for_each_block<T>(actual, reference, count, sums.non_finite,
                    [&](const Block<T>& as, const Block<T>& rs, std::int64_t size, bool trusted) {
                      Packet<T> excess = all_excess;
                      Packet<T> product = all_product;
                      Packet<T> poison = zero;  // x - x is NaN unless x is finite
                      for (std::int64_t i = 0; i < size; i += kLanes<T>) {
                        const Packet<T> a = as.packet(i);
                        const Packet<T> r = rs.packet(i);
                        const Packet<T> x = simd::pmax(simd::pabs(a), least);
                        const Packet<T> y = simd::pmax(simd::pabs(r), least);
                        const Packet<T> gap = simd::pabs(simd::psub(x, y));
                        const Packet<T> difference = simd::psub(a, r);
                        excess = simd::pmax(excess, simd::pdiv(gap, simd::pmin(x, y)));
                        product = simd::pmin(product, simd::pmul(a, r));
                        poison = simd::por(poison, simd::psub(difference, difference));
                      }
                      if (!trusted && simd::predux(poison) != 0) return false;
                      all_excess = excess;
                      all_product = product;
                      return true;
                    });
  sums.excess = larger(sums.excess, simd::predux_max(all_excess));
  sums.least_product = -larger(-sums.least_product, -simd::predux_min(all_product));
}

void ratio(Run actual, Run reference, std::int64_t count, double floor, RatioSums& sums) {
  if (actual.element == Element::kFloat64 || reference.element == Element::kFloat64) {
    ratio_as<double>(actual, reference, count, floor, sums);
  } else {
    ratio_as<float>(actual, reference, count, floor, sums);
  }
}

using Doubles = Packet<double>;

void scaled_error(Run actual, Run reference, std::int64_t count, ScaledErrorSums& sums) {
  const Doubles zero = simd::pset1<Doubles>(0);
  const Doubles one = simd::pset1<Doubles>(1);
  for_each_block<double>(
      actual, reference, count, sums.non_finite,
      [&](const Block<double>& as, const Block<double>& rs, std::int64_t size, bool trusted) {
        Doubles worst = zero;
        Doubles total = zero;
        for (std::int64_t i = 0; i < size; i += kLanes<double>) {
          const Doubles a = as.packet(i);
          const Doubles scale = simd::pmax(simd::pabs(a), one);
          const Doubles error = simd::pdiv(simd::psub(a, rs.packet(i)), scale);
          worst = simd::pmax(worst, simd::pabs(error));
          total = simd::padd(total, error);
        }
        const double sum = simd::predux(total);
        if (!trusted && __builtin_isfinite(sum) == 0) return false;
        sums.worst = larger(sums.worst, simd::predux_max(worst));
        sums.total += sum;
        return true;
      });
}

/// Sums over one lane group of the distance kernel; two of them hide the latency of the additions.
struct DistanceLanes {
  Doubles error2 = simd::pset1<Doubles>(0);
  Doubles reference2 = error2;
  Doubles along = error2;
  Doubles largest = error2;
  Doubles subnormal = error2;
  Doubles flushed = error2;

  void add(Doubles a, Doubles r, Doubles tiny) {
    const Doubles zero = simd::pset1<Doubles>(0);
    const Doubles difference = simd::psub(a, r);
    const Doubles size = simd::pabs(r);
    const Doubles small = simd::pand(simd::pcmp_lt(zero, size), simd::pcmp_lt(size, tiny));
    error2 = simd::pmadd(difference, difference, error2);
    reference2 = simd::pmadd(r, r, reference2);
    along = simd::pmadd(difference, r, along);
    largest = simd::pmax(largest, size);
    const Doubles one_if_small = simd::pand(small, simd::pset1<Doubles>(1));
    subnormal = simd::padd(subnormal, one_if_small);
    flushed = simd::padd(flushed, simd::pand(one_if_small, simd::pcmp_eq(a, zero)));
  }
};

void distance(Run actual, Run reference, std::int64_t count, double tiny, DistanceSums& sums) {
  const Doubles limit = simd::pset1<Doubles>(tiny);
  for_each_block<double>(
      actual, reference, count, sums.non_finite,
      [&](const Block<double>& as, const Block<double>& rs, std::int64_t size, bool trusted) {
        DistanceLanes even;
        DistanceLanes odd;
        for (std::int64_t i = 0; i < size; i += 2 * kLanes<double>) {
          even.add(as.packet(i), rs.packet(i), limit);
          odd.add(as.packet(i + kLanes<double>), rs.packet(i + kLanes<double>), limit);
        }
        const double error2 = simd::predux(simd::padd(even.error2, odd.error2));
        if (!trusted && __builtin_isfinite(error2) == 0) return false;
        const double reference2 = simd::predux(simd::padd(even.reference2, odd.reference2));
        sums.error2 += error2;
        sums.reference2 += reference2;
        sums.along += simd::predux(simd::padd(even.along, odd.along));
        sums.largest = larger(sums.largest, simd::predux_max(simd::pmax(even.largest, odd.largest)));
        sums.subnormal += simd::predux(simd::padd(even.subnormal, odd.subnormal));
        sums.flushed += simd::predux(simd::padd(even.flushed, odd.flushed));
        if (error2 > sums.block_error2) {
          sums.block_error2 = error2;
          sums.block_reference2 = reference2;
        }
        return true;
      });
}

void values(Run run, std::int64_t count, ValueSums& sums) {
  for (std::int64_t offset = 0; offset < count; offset += kBlock) {
    const std::int64_t size = block_size(count - offset);
    const Block<double> block(run, offset, size);
    const Eigen::Map<const Eigen::ArrayXd> x(block.data(), size);
    sums.max = larger(sums.max, x.maxCoeff());
    sums.min = -larger(-sums.min, -x.minCoeff());
    sums.squares += x.square().sum();
    sums.zeros += (x == 0).count();
    sums.nans += size - (x <= __builtin_huge_val()).count();
    for (std::int64_t i = 0; i < sums.bound_count; ++i) sums.at_most[i] += (x <= sums.bounds[i]).count();
    if (sums.directions == nullptr) continue;
    Eigen::Map<Eigen::ArrayX<char>>(sums.directions, size) = (x > 0).cast<char>();
    sums.directions += size;
  }
}

/// Fletcher's two running sums, on eight lanes of 64 bits: the second makes it depend on the order.
std::uint64_t checksum(const char* bytes, std::int64_t count) {
  using Words [[gnu::vector_size(64)]] = std::uint64_t;
  constexpr std::int64_t kWidth = sizeof(Words);
  Words sum{};
  Words sum_of_sums{};
  const auto add = [&](const char* from, std::int64_t size) {
    Words words{};
    __builtin_memcpy(&words, from, size);
    sum += words ^ (words >> 29);  // sign bits would otherwise be shifted out in pairs
    sum_of_sums += sum;
  };
  for (std::int64_t at = 0; at + kWidth <= count; at += kWidth) add(bytes + at, kWidth);
  if (count % kWidth != 0) add(bytes + (count / kWidth * kWidth), count % kWidth);
  constexpr std::uint64_t kOdd = 0x9E3779B97F4A7C15;
  std::uint64_t result = 0;
  for (int lane = 0; lane < 8; ++lane) result = (((result * kOdd) + sum[lane]) * kOdd) + sum_of_sums[lane];
  return result;
}

}  // namespace

const Kernels FREEBENCH_KERNEL_TABLE{.ratio = ratio,
                                     .scaled_error = scaled_error,
                                     .distance = distance,
                                     .values = values,
                                     .checksum = checksum};

}  // namespace freebench::compare
