// Every measure of a pair of runs, from one pass over memory.
#include "compare/kernels/lanes.h"
#include "compare/merge.h"

namespace freebench::compare::FREEBENCH_VARIANT {
namespace {

template <class T>
struct Bits;
template <>
struct Bits<float> {
  using One = std::uint32_t;
  using Lanes [[gnu::vector_size(sizeof(Packet<float>))]] = One;
};
template <>
struct Bits<double> {
  using One = std::uint64_t;
  using Lanes [[gnu::vector_size(sizeof(Packet<double>))]] = One;
};

/// The larger of two magnitudes. Their bits have the same order, and more of a core can compare integers.
template <class T>
[[gnu::always_inline]] inline Packet<T> greater(Packet<T> a, Packet<T> b) {
  if constexpr (sizeof(T) == sizeof(double)) {
    return simd::pmax(a, b);
  } else {
    const auto x = __builtin_bit_cast(typename Bits<T>::Lanes, a);
    const auto y = __builtin_bit_cast(typename Bits<T>::Lanes, b);
    return __builtin_bit_cast(Packet<T>, x < y ? y : x);
  }
}

/// Sums over every other packet of a block; two of them hide the latency of the additions.
template <class T>
struct Squares {
  Packet<T> error2 = simd::pset1<Packet<T>>(0);
  Packet<T> reference2 = error2;
  Packet<T> along = error2;
};

/// What a block adds to the maxima of a run. They stay in packets until the run ends.
template <class T>
struct Extremes {
  Packet<T> largest = simd::pset1<Packet<T>>(0);
  Packet<T> product = largest;

  void add_to(PairSums& sums) const {
    sums.largest = larger(sums.largest, simd::predux_max(largest));
    sums.least_product = smaller(sums.least_product, simd::predux_min(product));
  }
};

template <class T>
bool any(Packet<T> bits) {
  return simd::predux(simd::pabs(bits)) != 0;
}

template <class T, class A, class R>
void count_subnormals(const A* as, const R* rs, std::int64_t size, double tiny, PairSums& sums) {
  const Packet<T> zero = simd::pset1<Packet<T>>(0);
  const Packet<T> limit = simd::pset1<Packet<T>>(static_cast<T>(tiny));
  Packet<T> subnormal = zero;
  Packet<T> flushed = zero;
  for (std::int64_t i = 0; i < size; i += kLanes<T>) {
    const Packet<T> magnitude = simd::pabs(load<T>(rs + i));
    const Packet<T> small = simd::pand(simd::pcmp_lt(zero, magnitude), simd::pcmp_lt(magnitude, limit));
    const Packet<T> one_if_small = simd::pand(small, simd::pset1<Packet<T>>(1));
    subnormal = simd::padd(subnormal, one_if_small);
    flushed = simd::padd(flushed, simd::pand(one_if_small, simd::pcmp_eq(load<T>(as + i), zero)));
  }
  sums.subnormal += simd::predux(subnormal);
  sums.flushed += simd::predux(flushed);
}

template <class A, class R>
void add_scaled_error(const A* as, const R* rs, std::int64_t size, PairSums& sums) {
  using Doubles = Packet<double>;
  Doubles worst = simd::pset1<Doubles>(0);
  Doubles total = worst;
  for (std::int64_t i = 0; i < size; i += kLanes<double>) {
    const Doubles a = load<double>(as + i);
    const Doubles scale = simd::pmax(simd::pabs(a), simd::pset1<Doubles>(1));
    const Doubles error = simd::pdiv(simd::psub(a, load<double>(rs + i)), scale);
    worst = simd::pmax(worst, simd::pabs(error));
    total = simd::padd(total, error);
  }
  sums.worst_scaled = larger(sums.worst_scaled, simd::predux_max(worst));
  sums.total_scaled += simd::predux(total);
}

/// The ratio of two magnitudes, neither taken to be below `floor`, is 1 + gap / lesser.
template <class T>
struct Ratio {
  [[gnu::always_inline]] Ratio(Packet<T> a, Packet<T> r, Packet<T> floor) {
    const Packet<T> x = greater<T>(simd::pabs(a), floor);
    const Packet<T> y = greater<T>(simd::pabs(r), floor);
    gap = simd::pabs(simd::psub(x, y));
    lesser = simd::pmin(x, y);
  }
  Packet<T> gap;
  Packet<T> lesser;
};

/// Division is slow, so this is called only for a block that holds the worst ratio so far.
template <class T, class A, class R>
void raise_excess(const A* as, const R* rs, std::int64_t size, Packet<T> floor, PairSums& sums) {
  Packet<T> excess = simd::pset1<Packet<T>>(0);
  for (std::int64_t i = 0; i < size; i += kLanes<T>) {
    const Ratio<T> ratio(load<T>(as + i), load<T>(rs + i), floor);
    excess = simd::pmax(excess, simd::pdiv(ratio.gap, ratio.lesser));
  }
  sums.excess = larger(sums.excess, simd::predux_max(excess));
}

/// Measures a block in lanes of T. It returns false and records nothing if the block holds
/// a NaN or an infinity, or its squares leave the range of T.
template <class T, bool kWithRatio, class A, class R>
[[gnu::always_inline]] inline bool add_block(const A* as, const R* rs, std::int64_t size,
                                             const PairWanted& wanted, Extremes<T>& extremes,
                                             PairSums& sums) {
  using Lanes = Bits<T>::Lanes;
  const Packet<T> floor = simd::pset1<Packet<T>>(static_cast<T>(wanted.ratio_floor));
  const Packet<T> less_excess = simd::pset1<Packet<T>>(static_cast<T>(-sums.excess));
  Packet<T> beyond_excess = simd::pset1<Packet<T>>(0);
  Squares<T> even;
  Squares<T> odd;
  Extremes<T> now = extremes;
  Packet<T> differences = even.error2;
  Lanes least = ~Lanes{};  // the bits of the smallest magnitude, less 1, which makes a zero the largest
  const auto add = [&](Squares<T>& squares, std::int64_t i) __attribute__((always_inline)) {
    const Packet<T> a = load<T>(as + i);
    const Packet<T> r = load<T>(rs + i);
    const Packet<T> difference = simd::psub(a, r);
    const Packet<T> magnitude = simd::pabs(r);
    squares.error2 = simd::pmadd(difference, difference, squares.error2);
    squares.reference2 = simd::pmadd(r, r, squares.reference2);
    squares.along = simd::pmadd(difference, r, squares.along);
    now.largest = greater<T>(now.largest, magnitude);
    const Lanes below = __builtin_bit_cast(Lanes, magnitude) - 1;
    least = below < least ? below : least;
    if constexpr (sizeof(T) == sizeof(float)) differences = simd::por(differences, difference);
    if constexpr (kWithRatio) {
      const Ratio<T> ratio(a, r, floor);
      beyond_excess = simd::pmax(beyond_excess, simd::pmadd(less_excess, ratio.lesser, ratio.gap));
      now.product = simd::pmin(now.product, simd::pmul(a, r));
    }
  };
  for (std::int64_t i = 0; i < size; i += 2 * kLanes<T>) {
    look_ahead<2 * kLanes<T>>(as + i);
    look_ahead<2 * kLanes<T>>(rs + i);
    add(even, i);
    add(kWithRatio ? even : odd, i + kLanes<T>);  // the ratio needs the registers
  }

  const double error2 = simd::predux(simd::padd(even.error2, odd.error2));
  const double reference2 = simd::predux(simd::padd(even.reference2, odd.reference2));
  if (__builtin_isfinite(error2 + reference2) == 0) return false;
  if constexpr (sizeof(T) == sizeof(float)) {
    if (error2 < kLeastFloatSquares && any<T>(differences)) return false;
    if (reference2 < kLeastFloatSquares && any<T>(__builtin_bit_cast(Packet<T>, ~least))) return false;
  }
  extremes = now;
  sums.error2 += error2;
  sums.reference2 += reference2;
  sums.along += simd::predux(simd::padd(even.along, odd.along));
  if (error2 > sums.block_error2) {
    sums.block_error2 = error2;
    sums.block_reference2 = reference2;
  }
  const Lanes is_small = least < __builtin_bit_cast(typename Bits<T>::One, static_cast<T>(wanted.tiny)) - 1;
  if (any<T>(__builtin_bit_cast(Packet<T>, is_small))) count_subnormals<T>(as, rs, size, wanted.tiny, sums);
  if (kWithRatio && any<T>(beyond_excess)) raise_excess<T>(as, rs, size, floor, sums);
  if (wanted.scaled_error) add_scaled_error(as, rs, size, sums);
  return true;
}

/// One value at a time, in float64.
[[gnu::noinline]] void add_with_care(const double* as, const double* rs, std::int64_t size,
                                     const PairWanted wanted, PairSums& sums) {
  double row[slot::kCount]{};
  for (std::int64_t i = 0; i < size; ++i) add_pair(as[i], rs[i], wanted, row);
  merge(sums, sums_of_row(row, row[slot::kError2], row[slot::kReference2]));
}

/// A block in its own type, followed by zeros up to a multiple of kStride. Zeros move no measure.
template <class T>
const T* whole_block(const T* data, std::int64_t size, void* scratch) {
  if (size == padded(size)) return data;
  __builtin_memset(static_cast<char*>(scratch) + ((padded(size) - kStride) * sizeof(T)), 0,
                   kStride * sizeof(T));
  return static_cast<const T*>(__builtin_memcpy(scratch, data, size * sizeof(T)));
}

template <bool kWithRatio, class A, class R>
void add_run(const A* actual, const R* reference, std::int64_t count, const PairWanted& wanted,
             PairSums& sums) {
  // Two values of at most 32 bits that are near each other have an exact difference in float32.
  using T = std::conditional_t<sizeof(A) == sizeof(double) || sizeof(R) == sizeof(double), double, float>;
  alignas(64) double scratch[4][kBlock];
  Extremes<T> extremes;
  for (std::int64_t offset = 0; offset < count; offset += kBlock) {
    const std::int64_t size = block_size(count - offset);
    const A* as = whole_block(actual + offset, size, scratch[0]);
    const R* rs = whole_block(reference + offset, size, scratch[1]);
    if (add_block<T, kWithRatio>(as, rs, padded(size), wanted, extremes, sums)) continue;
    for (std::int64_t i = 0; i < padded(size); i += kLanes<double>) {
      simd::pstore(scratch[2] + i, load<double>(as + i));
      simd::pstore(scratch[3] + i, load<double>(rs + i));
    }
    add_with_care(scratch[2], scratch[3], padded(size), wanted, sums);
  }
  extremes.add_to(sums);
}

}  // namespace

void pair(Run actual, Run reference, std::int64_t count, const PairWanted& wanted, PairSums& sums) {
  with_type(actual, [&](const auto* as) {
    with_type(reference, [&](const auto* rs) {
      if (wanted.ratio_floor > 0) {
        add_run<true>(as, rs, count, wanted, sums);
      } else {
        add_run<false>(as, rs, count, wanted, sums);
      }
    });
  });
}

}  // namespace freebench::compare::FREEBENCH_VARIANT
