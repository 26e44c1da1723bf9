#include "common/text.h"

#include <array>
#include <boost/algorithm/string/replace.hpp>
#include <boost/format.hpp>
#include <charconv>
#include <cmath>

namespace freebench {

std::string as_text(const std::string& text) {
  return text.find_first_of("=+-@\t\r") == 0 ? '\'' + text : text;
}

std::string csv_line(const std::vector<std::string>& cells) {
  std::string line;
  for (const std::string& cell : cells) {
    if (&cell != cells.data()) line += ',';
    const bool plain = cell.find_first_of(",\"\r\n") == std::string::npos;
    line += plain ? cell : '"' + boost::replace_all_copy(cell, "\"", "\"\"") + '"';
  }
  return line + "\r\n";
}

std::string hex_of(std::uint32_t value) { return str(boost::format("%08x") % value); }

std::string brief(double value) { return str(boost::format("%.3g") % value); }

std::string percent(double share) {
  const double size = std::abs(100 * share);
  return str(boost::format(size >= 10 && size < 1e6 ? "%.0f%%" : "%.2g%%") % (100 * share));
}

std::string relative_size(double share) {
  if (std::isinf(share)) return "infinite";
  return share == 0 || (share >= 1e-5 && share < 1e3) ? percent(share) : brief(share);
}

std::string python_float(double value) {
  if (std::isnan(value)) return "nan";
  const bool fixed = value == 0 || (std::abs(value) >= 1e-4 && std::abs(value) < 1e16);
  std::array<char, 40> buffer{};
  const auto format = fixed ? std::chars_format::fixed : std::chars_format::scientific;
  const std::string text(buffer.data(), std::to_chars(buffer.begin(), buffer.end(), value, format).ptr);
  return fixed && text.find('.') == std::string::npos ? text + ".0" : text;
}

}  // namespace freebench
