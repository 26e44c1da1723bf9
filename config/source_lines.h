// Some lines of some source files, as the options name them.
#pragma once

#include <string>

#include "common/label.h"

namespace freebench {

/// FILE, FILE:LINE or FILE:FIRST-LAST. FILE is the end of a path, or a glob for that.
class SourceLines {
 public:
  /// Throws std::invalid_argument.
  explicit SourceLines(const std::string& text);

  [[nodiscard]] bool holds(const Place& place) const;

 private:
  std::string file_;
  int first_ = 0;
  int last_ = 0;  // 0 for the whole file
};

}  // namespace freebench
