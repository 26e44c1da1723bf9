// JSON text in which the statistics of tensors may still be on their device.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "compare/statistics.h"

namespace freebench::record {

std::string quoted(std::string_view text);
/// As Python's json module spells it, NaN and Infinity too.
std::string number(double value);

class Draft {
 public:
  Draft() = default;
  explicit Draft(std::string text) : text_(std::move(text)) {}

  Draft& operator<<(std::string_view text) {
    text_ += text;
    return *this;
  }
  Draft& operator<<(const Draft& other);
  /// The fields Max, Min, Mean and Norm, and the counts, each after a comma.
  Draft& operator<<(compare::Later<compare::Summary> summary);

  /// Adds a comma unless a list or an object has just been opened.
  Draft& item();
  Draft& key(std::string_view name) { return item() << quoted(name) << ": "; }

  [[nodiscard]] bool empty() const { return text_.empty(); }
  /// Once the readout has been read.
  [[nodiscard]] std::string text() const;

 private:
  std::string text_;
  std::vector<std::pair<std::size_t, compare::Later<compare::Summary>>> gaps_;  // by position
};

}  // namespace freebench::record
