#include "config/spelling.h"

#include <algorithm>
#include <cctype>
#include <numeric>

namespace freebench {
namespace {

std::size_t edit_distance(std::string_view a, std::string_view b) {
  const auto fold = [](char letter) { return std::tolower(static_cast<unsigned char>(letter)); };
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t replaced = diagonal + (fold(letter) == fold(b[j - 1]) ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string nearest(std::string_view typed, const std::vector<std::string>& candidates) {
  const auto best = std::ranges::min_element(candidates, {}, [&](const std::string& candidate) {
    return edit_distance(typed.substr(0, 200), candidate);
  });
  return best == candidates.end() ? std::string() : *best;
}

std::string suggest(std::string_view typed, const std::vector<std::string>& candidates) {
  std::string text = "did you mean '" + nearest(typed, candidates) + "'? The choices are ";
  for (const std::string& candidate : candidates)
    text += (&candidate == candidates.data() ? "" : ", ") + candidate;
  return text;
}

}  // namespace freebench
