// Parsing, validation and help for a struct of options, all derived from one list of its fields.
#pragma once

#include <freebench/options.h>

#include <algorithm>
#include <boost/hana/for_each.hpp>
#include <boost/hana/tuple.hpp>
#include <limits>
#include <stdexcept>
#include <utility>

#include "common/patterns.h"
#include "config/settings.h"
#include "config/spelling.h"

namespace freebench::fields {

using Names = std::vector<std::string>;

template <class Record, class T>
struct Field {
  const char* name;
  T Record::* member;
  const char* help;
  Names (*choices)();
  bool takes_several = false;  ///< of its choices, which it holds separated by commas
};

template <class Record, class T>
constexpr Field<Record, T> field(const char* name, T Record::* member, const char* help = "",
                                 Names (*choices)() = nullptr, bool takes_several = false) {
  return {name, member, help, choices, takes_several};
}

[[noreturn]] inline void refuse(const std::string& name, const std::string& problem) {
  throw std::invalid_argument(name + ": " + problem);
}

Names names(const auto& list) {
  Names found;
  boost::hana::for_each(list, [&](const auto& each) { found.emplace_back(each.name); });
  return found;
}

// What is wrong with a value; empty if nothing is. Every number is a count, a size or a tolerance.

inline std::string problem_with(std::int64_t number) {
  return number > 0 ? "" : "expected a number above 0, got " + std::to_string(number);
}

inline std::string problem_with(const Size& size) {
  return size.bytes >= 0 ? "" : "expected a size from 0 up, got " + std::to_string(size.bytes);
}

inline std::string problem_with(const Count& count) {
  return count.value >= -1 ? ""
                           : "expected a number of calls, or -1 for all, got " + std::to_string(count.value);
}

inline std::string problem_with(const Share& share) {
  return share.value >= 0 ? "" : "expected a share from 0 up, got " + YAML::Node(share.value).Scalar();
}
inline std::string problem_with(const std::vector<Range>& ranges) {
  for (const Range& range : ranges) {
    if (range.last > std::numeric_limits<std::int32_t>::max())
      return std::to_string(range.last) + " is beyond the limit of 2147483647; to go on to the end, use that";
    if (range.first >= 0 && range.last >= range.first) continue;
    return "{" + std::to_string(range.first) + ", " + std::to_string(range.last) +
           "} is not a rising range from 0 up, such as {4, 6}";
  }
  return {};
}

inline std::string problem_with(const std::vector<Tolerance>& tolerances) {
  for (const Tolerance& tolerance : tolerances) {
    if (tolerance.error > 0) continue;
    return "expected a relative error above 0, got " + YAML::Node(tolerance.error).Scalar();
  }
  return {};
}

inline std::string problem_with(const std::vector<double>& bounds) {
  const bool rises =
      !bounds.empty() && std::ranges::adjacent_find(bounds, std::greater_equal{}) == bounds.end();
  return rises ? "" : "expected numbers that rise, such as [-1, 0, 1]";
}

template <class Record, class T>
std::string problem_with(const Field<Record, T>& each, const T& value) {
  if constexpr (std::is_same_v<T, std::string>) {
    for (const std::string& name : each.takes_several ? split_layers(value) : Names{value}) {
      if (each.choices == nullptr || std::ranges::count(each.choices(), name) > 0) continue;
      return "unknown value '" + name + "'; " + suggest(name, each.choices());
    }
  } else if constexpr (!std::is_same_v<T, bool> && !std::is_same_v<T, Names>) {
    return problem_with(value);
  }
  return {};
}

/// Null restores the default.
template <class Record>
void read(const auto& list, const Setting& setting, Record& record) {
  const Names known = names(list);
  if (std::ranges::count(known, setting.name()) == 0)
    setting.refuse("unknown option; " + suggest(setting.name(), known));
  boost::hana::for_each(list, [&]<class T>(const Field<Record, T>& each) {
    if (setting.name() != each.name) return;
    T value = Record().*each.member;
    if (!setting.is_null() && each.choices == nullptr) setting.read(value);
    if constexpr (std::is_same_v<T, std::string>) {
      if (each.choices != nullptr && !setting.is_null()) {
        value.clear();
        for (const Setting& item : each.takes_several ? setting.items() : std::vector{setting})
          value += (value.empty() ? "" : ",") + item.choice(each.choices());
      }
    }
    if (const std::string problem = problem_with(each, value); !problem.empty()) setting.refuse(problem);
    record.*each.member = std::move(value);
  });
}

void check(const auto& list, const auto& record) {
  boost::hana::for_each(list, [&](const auto& each) {
    if (const std::string problem = problem_with(each, record.*each.member); !problem.empty())
      refuse(each.name, problem);
  });
}

std::vector<OptionHelp> help(const auto& list) {
  std::vector<OptionHelp> rows;
  boost::hana::for_each(list, [&]<class Record, class T>(const Field<Record, T>& each) {
    std::string text = each.help;
    const char* separator = ": ";
    for (const std::string& choice : each.choices != nullptr ? each.choices() : Names{}) {
      text += std::exchange(separator, ", ") + choice;
    }
    if constexpr (std::is_same_v<T, std::string> || (std::is_arithmetic_v<T> && !std::is_same_v<T, bool>)) {
      const std::string preset = YAML::Node(Record().*each.member).Scalar();
      if (!preset.empty()) text += " (default: " + preset + ')';
    }
    rows.push_back({.name = each.name, .text = text, .is_switch = std::is_same_v<T, bool>});
  });
  return rows;
}

}  // namespace freebench::fields
