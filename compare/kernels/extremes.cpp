// As signed integers, the bits of positive floats are in their order; as unsigned ones, negative floats lie
// above those, by magnitude. NaNs lie beyond the infinities. So two integer maxima tell all, with no
// conversion.
#include "compare/kernels/lanes.h"

namespace freebench::compare::FREEBENCH_VARIANT {
namespace {

template <class Signed, class Unsigned, class T>
void add_extremes(const T* data, std::int64_t count, Extremes& sums) {
  using SignedLanes [[gnu::vector_size(sizeof(Packet<float>))]] = Signed;
  using UnsignedLanes [[gnu::vector_size(sizeof(Packet<float>))]] = Unsigned;
  constexpr std::int64_t kEach = sizeof(SignedLanes) / sizeof(T);
  constexpr std::int64_t kPackets = 4;
  SignedLanes positive[kPackets]{};
  UnsignedLanes negative[kPackets]{};
  const auto add = [&](std::int64_t into, const T* from, std::int64_t size) __attribute__((always_inline)) {
    SignedLanes bits{};
    __builtin_memcpy(&bits, from, size * sizeof(T));
    const auto plain = __builtin_bit_cast(UnsignedLanes, bits);
    positive[into] = positive[into] < bits ? bits : positive[into];
    negative[into] = negative[into] < plain ? plain : negative[into];
  };
  std::int64_t done = 0;
  for (; done + (kPackets * kEach) <= count; done += kPackets * kEach) {
    look_ahead<kPackets * kEach>(data + done);
    for (std::int64_t j = 0; j < kPackets; ++j) add(j, data + done + (j * kEach), kEach);
  }
  for (; done + kEach <= count; done += kEach) add(0, data + done, kEach);
  if (done < count) add(0, data + done, count - done);

  for (std::int64_t j = 1; j < kPackets; ++j) {
    positive[0] = positive[0] < positive[j] ? positive[j] : positive[0];
    negative[0] = negative[0] < negative[j] ? negative[j] : negative[0];
  }
  Signed most = 0;
  Unsigned least = 0;
  for (std::int64_t lane = 0; lane < kEach; ++lane) {
    most = most < positive[0][lane] ? positive[0][lane] : most;
    least = least < negative[0][lane] ? negative[0][lane] : least;
  }
  const double above = value_of(__builtin_bit_cast(T, most));
  const double below = -value_of(__builtin_bit_cast(T, least));
  sums.above = larger(sums.above, above);
  sums.below = larger(sums.below, below);
  sums.has_nan = sums.has_nan || __builtin_isnan(above) != 0 || __builtin_isnan(below) != 0;
}

}  // namespace

void extremes(Run run, std::int64_t count, Extremes& sums) {
  with_type(run, [&]<class T>(const T* data) {
    if constexpr (sizeof(T) == 2) {
      add_extremes<std::int16_t, std::uint16_t>(data, count, sums);
    } else if constexpr (sizeof(T) == 4) {
      add_extremes<std::int32_t, std::uint32_t>(data, count, sums);
    } else {
      add_extremes<std::int64_t, std::uint64_t>(data, count, sums);
    }
  });
}

}  // namespace freebench::compare::FREEBENCH_VARIANT
