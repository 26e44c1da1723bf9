#include "config/source_lines.h"

#include <regex>
#include <stdexcept>

#include "common/patterns.h"

namespace freebench {

SourceLines::SourceLines(const std::string& text) {
  static const std::regex form(R"((?:\./)?([^:]+)(?::([1-9]\d{0,8})(?:-(\d{1,9}))?)?)");
  std::smatch parts;
  if (text.size() <= 4096 && std::regex_match(text, parts, form)) {
    file_ = parts[1];
    if (parts[2].matched) first_ = last_ = std::stoi(parts[2]);
    if (parts[3].matched) last_ = std::stoi(parts[3]);
  }
  if (file_.empty() || last_ < first_) {
    throw std::invalid_argument("'" + text +
                                "' names no source lines; write model.py, model.py:42 or model.py:42-45");
  }
}

bool SourceLines::holds(const Place& place) const {
  if (last_ > 0 && (place.line < first_ || place.line > last_)) return false;
  return place.file == file_ || matches(file_, place.file) || matches("*/" + file_, place.file);
}

}  // namespace freebench
