// The values that one run has computed, whatever their shapes and order.
//
// Note [Twins pair values]
// Two float64 runs of the same mathematics agree in a dozen digits, and two unrelated values hardly ever
// agree in ten. So a value's first 32 bits of mantissa name it. A table that is full keeps only a sample,
// which is chosen by the values themselves, and so is the same in any run.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace freebench::compare {

class ValueTable {
 public:
  /// `capacity` is a power of two; each entry takes 16 bytes, and half of them are used.
  explicit ValueTable(std::size_t capacity = 1 << 22)
      : capacity_(capacity), entries_(std::min<std::size_t>(capacity, 1 << 14)) {}

  /// `real` is what the program has for `twin`, and `call` any number.
  void add(const at::Tensor& twin, const at::Tensor& real, std::uint32_t call);

  /// Two masks. A value is in neither if it is outside the sample, or too small among the others to have ten
  /// digits.
  struct Found {
    at::Tensor present;
    at::Tensor absent;
  };
  [[nodiscard]] Found look_up(const at::Tensor& twin) const;

  struct Bits {
    std::int64_t sampled = 0;
    std::int64_t paired = 0;     ///< with values of the same dtype
    std::int64_t differing = 0;  ///< of those, in the program's own bits
    std::uint32_t call = 0;      ///< that added one of the differing
  };
  [[nodiscard]] Bits compare_bits(const at::Tensor& twin, const at::Tensor& real) const;

  /// One in so many values is kept.
  [[nodiscard]] std::int64_t sampling() const { return std::int64_t{1} << halvings_; }

 private:
  struct Entry {
    std::uint64_t cell = 0;  // 0 in a free one
    std::uint32_t bits = 0;
    std::uint32_t call = 0;
  };

  [[nodiscard]] bool is_sampled(std::uint64_t cell) const;
  [[nodiscard]] std::size_t slot_of(std::uint64_t cell) const;
  [[nodiscard]] bool contains(std::uint64_t cell) const;
  void for_each_sampled(const at::Tensor& twin, const at::Tensor& real, const auto& visit) const;
  void insert(const Entry& entry);
  void make_room();

  std::size_t capacity_;
  std::vector<Entry> entries_;  // open addressing
  std::size_t used_ = 0;
  unsigned halvings_ = 0;
};

}  // namespace freebench::compare
