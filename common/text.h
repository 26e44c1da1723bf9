// Numbers as text, and CSV as spreadsheets read it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace freebench {

/// A CSV file begins with this, so that spreadsheets read it as UTF-8.
inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

std::string csv_line(const std::vector<std::string>& cells);

/// The user's text, kept from being read as a formula.
std::string as_text(const std::string& text);

/// Eight hexadecimal digits.
std::string hex_of(std::uint32_t value);

/// Three significant digits.
std::string brief(double value);

/// Such as "3.1%" for 0.0314: two significant digits, or all before the point.
std::string percent(double share);

/// As a percentage, unless that would need an exponent.
std::string relative_size(double share);

/// The shortest text that reads back as the same number, spelt as Python spells a float.
std::string python_float(double value);

}  // namespace freebench
