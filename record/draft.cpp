#include "record/draft.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "report/csv.h"

namespace freebench::record {

std::string quoted(std::string_view text) {
  const auto is_plain = [](char letter) {
    return letter >= ' ' && letter <= '~' && letter != '"' && letter != '\\';
  };
  if (std::ranges::all_of(text, is_plain)) return std::string(1, '"').append(text) + '"';
  return nlohmann::json(text).dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
}

std::string number(double value) {
  if (std::isinf(value)) return value > 0 ? "Infinity" : "-Infinity";
  return std::isnan(value) ? "NaN" : python_float(value);
}

Draft& Draft::operator<<(const Draft& other) {
  for (const auto& [position, summary] : other.gaps_) gaps_.emplace_back(text_.size() + position, summary);
  return *this << other.text_;
}

Draft& Draft::operator<<(compare::Later<compare::Summary> summary) {
  gaps_.emplace_back(text_.size(), std::move(summary));
  return *this;
}

Draft& Draft::item() {
  return text_.empty() || text_.back() == '[' || text_.back() == '{' ? *this : *this << ", ";
}

std::string Draft::text() const {
  std::string text;
  std::size_t done = 0;
  const auto add = [&](const char* name, const std::string& value) {
    text.append(", \"").append(name).append("\": ").append(value);
  };
  for (const auto& [position, summary] : gaps_) {
    text.append(text_, done, position - done);
    done = position;
    add("Max", number(summary->max));
    add("Min", number(summary->min));
    add("Mean", number(summary->mean));
    add("Norm", number(summary->norm));
    const compare::Moments& finite = summary->finite;
    add("nan_count", std::to_string(finite.nans));
    add("inf_count", std::to_string(finite.above + finite.below));
    if (finite.nans + finite.above + finite.below == 0 || finite.max < finite.min) continue;
    add("Max_except_inf_nan", number(finite.max));
    add("Min_except_inf_nan", number(finite.min));
  }
  return text.append(text_, done);
}

}  // namespace freebench::record
