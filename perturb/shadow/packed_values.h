// Follows values through a format that torch cannot cast to, such as float4.
//
// A program rounds and packs those by bit operations, which no twin can follow. So scaled values are
// remembered when their bits are read. A tensor without a twin that later holds exactly their rounding to
// such a format is them, unpacked, and gets their twin.
#pragma once

#include <deque>

#include "perturb/shadow/quantization.h"

namespace freebench::perturb {

class PackedValues {
 public:
  struct Match {
    TwinRef source;
    Label label;  ///< of the call that first read the bits
    const Operator* op;
    Quantization::Step step;
  };

  /// `bits` is a view of the twin's tensor in another dtype. The oldest go, to stay within `most_bytes`.
  void add(TwinRef twin, const at::Tensor& bits, const CheckedCall& checked, std::int64_t most_bytes);
  /// It waits for a device.
  std::optional<Match> find(const at::Tensor& tensor);
  [[nodiscard]] bool empty() const { return entries_.empty(); }
  /// Whether some have not been found again since this was last asked.
  bool has_lost_some();
  void clear() { *this = {}; }

 private:
  struct Entry {
    TwinRef twin;
    at::Tensor real;  // flat, in float32
    Label label;
    const Operator* op;
    bool was_found = false;
  };
  std::deque<Entry> entries_;
  std::int64_t bytes_ = 0;
  bool has_dropped_ = false;
};

}  // namespace freebench::perturb
