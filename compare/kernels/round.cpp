// Rounding to a narrow format, without leaving float32.
#include "compare/kernels/lanes.h"

namespace freebench::compare::FREEBENCH_VARIANT {
namespace {

template <class P>
P to_steps(P x, const Steps& steps) {
  const auto all = [](float value) { return simd::pset1<P>(value); };
  const P size = simd::pabs(x);
  const P infinity = all(__builtin_huge_valf());  // its bits are those of the exponent
  const P step = simd::pmax(simd::pmul(simd::pand(size, infinity), all(steps.eps)), all(steps.least_step));
  const P rounded = simd::pmul(simd::print(simd::pdiv(size, step)), step);
  const P limited = simd::pselect(simd::pcmp_le(rounded, all(steps.largest)), rounded, all(steps.beyond));
  return simd::pselect(simd::pcmp_eq(x, x), simd::por(limited, simd::pand(x, all(-0.0F))), x);
}

}  // namespace

void round(float* values, std::int64_t count, Steps steps) {
  using P = Packet<float>;
  constexpr std::int64_t kSize = kLanes<float>;
  std::int64_t done = 0;
  for (; done + kSize <= count; done += kSize)
    simd::pstoreu(values + done, to_steps(simd::ploadu<P>(values + done), steps));
  float rest[kSize] = {};
  __builtin_memcpy(rest, values + done, (count - done) * sizeof(float));
  simd::pstoreu(rest, to_steps(simd::ploadu<P>(rest), steps));
  __builtin_memcpy(values + done, rest, (count - done) * sizeof(float));
}

}  // namespace freebench::compare::FREEBENCH_VARIANT
