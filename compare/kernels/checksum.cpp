#include "compare/kernels/lanes.h"

namespace freebench::compare::FREEBENCH_VARIANT {

/// Fletcher's two running sums, on lanes of 64 bits: the second makes it depend on the order.
std::uint64_t checksum(const char* bytes, std::int64_t count) {
  using Words [[gnu::vector_size(sizeof(Packet<double>))]] = std::uint64_t;
  constexpr std::int64_t kLine = 64;
  Words sum{};
  Words sum_of_sums{};
  const auto add_line = [&](const char* line) {
    for (std::size_t at = 0; at < kLine; at += sizeof(Words)) {
      Words words;
      __builtin_memcpy(&words, line + at, sizeof(Words));
      sum += words ^ (words >> 29);  // sign bits would otherwise be shifted out in pairs
      sum_of_sums += sum;
    }
  };
  const std::int64_t whole = count / kLine * kLine;
  for (std::int64_t at = 0; at < whole; at += kLine) {
    look_ahead<kLine>(bytes + at);
    add_line(bytes + at);
  }
  if (whole < count) {
    char last[kLine]{};
    add_line(static_cast<const char*>(__builtin_memcpy(last, bytes + whole, count - whole)));
  }

  constexpr std::uint64_t kOdd = 0x9E3779B97F4A7C15;
  std::uint64_t result = 0;
  for (int lane = 0; lane < kLanes<double>; ++lane)
    result = (((result * kOdd) + sum[lane]) * kOdd) + sum_of_sums[lane];
  return result;
}

}  // namespace freebench::compare::FREEBENCH_VARIANT
