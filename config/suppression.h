// The option `ignore`: findings that the user knows of.
#pragma once

#include <optional>
#include <string>

#include "common/kind.h"
#include "config/source_lines.h"

namespace freebench {

/// Conditions separated by spaces, all of which must hold: FILE, FILE:LINE, module=GLOB, op=GLOB, kind=KIND.
class Suppression {
 public:
  /// Throws std::invalid_argument.
  explicit Suppression(const std::string& text);

  [[nodiscard]] bool covers(const Label& label, Kind kind, const std::string& package) const;
  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  std::string text_;
  std::optional<SourceLines> lines_;
  std::string module_;
  std::string op_;
  std::string kind_;
  std::string package_;
};

}  // namespace freebench
