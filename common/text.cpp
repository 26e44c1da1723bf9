#include "common/text.h"

#include <array>
#include <boost/algorithm/string/replace.hpp>
#include <charconv>
#include <cmath>
#include <iomanip>
#include <sstream>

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

std::string hex_of(std::uint32_t value) {
  std::string digits;
  for (int shift = 28; shift >= 0; shift -= 4)
    digits += std::string_view("0123456789abcdef")[value >> shift & 15U];
  return digits;
}

std::string brief(double value) {
  std::ostringstream text;
  text.precision(3);
  text << value;
  return text.str();
}

std::string percent(double share) {
  std::ostringstream out;
  const double size = std::abs(100 * share);
  (size >= 10 && size < 1e6 ? out << std::fixed << std::setprecision(0) : out << std::setprecision(2))
      << 100 * share;
  return out.str() + '%';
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
