// The option `ignore`: findings that the user knows of.
#pragma once

#include <optional>
#include <string>

#include "report/source_lines.h"
#include "report/verdict.h"

namespace freebench {

/// Conditions separated by spaces, all of which must hold: FILE, FILE:LINE, module=GLOB, op=GLOB, kind=KIND.
class Silence {
 public:
  /// Throws std::invalid_argument.
  explicit Silence(const std::string& text);

  [[nodiscard]] bool covers(const Label& label, Kind kind) const;
  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  std::string text_;
  std::optional<SourceLines> lines_;
  std::string module_;
  std::string op_;
  std::string kind_;
};

}  // namespace freebench
