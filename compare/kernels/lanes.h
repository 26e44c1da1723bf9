// Note [One source, several instruction sets]
// The build compiles this folder once per instruction set. An inline function emitted by two of those objects
// would be merged by the linker, and AVX-512 code could then run on a CPU without it. So the build renames
// the Eigen namespace per variant, everything here lies in the variant's own namespace, and no function
// template of the standard library is called.
#pragma once

#include <Eigen/Core>

#include "compare/kernels.h"

namespace freebench::compare::FREEBENCH_VARIANT {

void pair(Run actual, Run reference, std::int64_t count, const PairWanted& wanted, PairSums& sums);
void moments(Run run, std::int64_t count, Moments& sums);
void extremes(Run run, std::int64_t count, Extremes& sums);
void distribution(Run run, std::int64_t count, Distribution& sums);
void add_noise(Run run, std::int64_t count, Noise noise, void* into);
void round(float* values, std::int64_t count, Steps steps);
std::uint64_t checksum(const char* bytes, std::int64_t count);

namespace simd = Eigen::internal;

template <class T>
using Packet = simd::packet_traits<T>::type;
template <class T>
inline constexpr std::int64_t kLanes = simd::packet_traits<T>::size;

/// Every kernel steps through a block by a divisor of this many elements.
inline constexpr std::int64_t kStride = 32;

constexpr double larger(double a, double b) { return a < b ? b : a; }
constexpr double smaller(double a, double b) { return a < b ? a : b; }
constexpr std::int64_t block_size(std::int64_t left) { return left < kBlock ? left : kBlock; }
constexpr std::int64_t padded(std::int64_t count) { return (count + kStride - 1) / kStride * kStride; }

template <class T>
double value_of(T x) {
  if constexpr (sizeof(T) == 2) {
    return static_cast<float>(x);
  } else {
    return x;
  }
}

/// Calls `visit` with the run's data as a pointer to its own type.
template <class Visit>
void with_type(Run run, const Visit& visit) {
  switch (run.element) {
    case Element::kFloat16:
      return visit(static_cast<const Eigen::half*>(run.data));
    case Element::kBFloat16:
      return visit(static_cast<const Eigen::bfloat16*>(run.data));
    case Element::kFloat32:
      return visit(static_cast<const float*>(run.data));
    case Element::kFloat64:
      return visit(static_cast<const double*>(run.data));
  }
}

/// One packet of T, from as many values of a type that is no wider.
template <class T, class From>
[[gnu::always_inline]] inline Packet<T> load(const From* from) {
  if constexpr (sizeof(From) == sizeof(T)) {
    return simd::ploadu<Packet<T>>(from);
#ifdef EIGEN_VECTORIZE_AVX
  } else if constexpr (sizeof(T) == sizeof(float)) {
    return simd::pcast<Packet<From>, Packet<float>>(simd::ploadu<Packet<From>>(from));
#endif
#ifdef EIGEN_VECTORIZE_AVX512
  } else if constexpr (sizeof(From) == sizeof(float)) {  // Eigen casts only between packets of one size
    return _mm512_cvtps_pd(simd::ploadu<simd::Packet8f>(from));
  } else {
    using Eight = simd::unpacket_traits<Packet<From>>::half;
    return _mm512_cvtps_pd(simd::pcast<Eight, simd::Packet8f>(simd::ploadu<Eight>(from)));
#elif defined(EIGEN_VECTORIZE_AVX2)
  } else if constexpr (sizeof(From) == sizeof(float)) {
    return _mm256_cvtps_pd(simd::ploadu<simd::Packet4f>(from));
  } else if constexpr (std::is_same_v<From, Eigen::half>) {
    return _mm256_cvtps_pd(_mm_cvtph_ps(_mm_loadu_si64(from)));
  } else {
    return _mm256_cvtps_pd(_mm_castsi128_ps(_mm_unpacklo_epi16(_mm_setzero_si128(), _mm_loadu_si64(from))));
#else
  } else {
    alignas(64) T lanes[kLanes<T>];
    for (std::int64_t i = 0; i < kLanes<T>; ++i) lanes[i] = static_cast<T>(value_of(from[i]));
    return simd::pload<Packet<T>>(lanes);
#endif
  }
}

/// Asks for the memory further on, since the hardware's own guesses stop at each page's end. The distances
/// are the best for EPYCs with and without AVX-512.
template <std::int64_t kElements, class T>
[[gnu::always_inline]] inline void look_ahead(const T* at) {
  constexpr std::size_t kAhead = sizeof(Packet<float>) == 64 ? 256 : 2048;
  for (std::size_t line = 0; line < kElements * sizeof(T); line += 64)
    __builtin_prefetch(reinterpret_cast<const char*>(at) + kAhead + line);
}

}  // namespace freebench::compare::FREEBENCH_VARIANT
