// A copy of a run, with noise.
#include "compare/kernels/lanes.h"

namespace freebench::compare::FREEBENCH_VARIANT {
namespace {

template <class T>
T rounded(double value) {
  if constexpr (sizeof(T) == sizeof(double)) {
    return value;
  } else {
    return T(static_cast<float>(value));
  }
}

/// Magnitudes are ordered as their bits are, so eligible values are found without converting them.
template <class T>
void move_values(const T* from, std::int64_t count, Noise noise, T* __restrict to) {
  using Wide = std::conditional_t<sizeof(T) == sizeof(double), std::int64_t, std::int32_t>;
  using Word [[gnu::may_alias]] = std::conditional_t<sizeof(T) == 2, std::int16_t, Wide>;
  const auto bits_of = [](double value) {
    const T own = rounded<T>(value);
    return *reinterpret_cast<const Word*>(&own);
  };
  const Word threshold = bits_of(noise.threshold);
  const Word infinity = bits_of(__builtin_huge_val());
  const auto no_sign = static_cast<Word>(~bits_of(-0.0));
  const auto* old_bits = reinterpret_cast<const Word*>(from);
  auto* bits = reinterpret_cast<Word*>(to);
  const auto moves = [&](Word word) {
    return ((word & no_sign) > threshold) & ((word & no_sign) < infinity);
  };
  if (noise.added == 0) {
    for (std::int64_t i = 0; i < count; ++i) bits[i] = old_bits[i] ^ (moves(old_bits[i]) ? 1 : 0);
    return;
  }
  using Values = Eigen::ArrayX<T>;
  for (std::int64_t offset = 0; offset < count; offset += kBlock) {
    const std::int64_t size = block_size(count - offset);
    Eigen::Map<Values>(to + offset, size) =
        Eigen::Map<const Values>(from + offset, size) + rounded<T>(noise.added);
    for (std::int64_t i = offset; i < offset + size; ++i) {
      const Word moved = bits[i];
      const Word old = old_bits[i];
      bits[i] = moves(old) ? moved : old;
    }
  }
}

}  // namespace

void add_noise(Run run, std::int64_t count, Noise noise, void* into) {
  with_type(run, [&]<class T>(const T* from) { move_values(from, count, noise, static_cast<T*>(into)); });
}

}  // namespace freebench::compare::FREEBENCH_VARIANT
