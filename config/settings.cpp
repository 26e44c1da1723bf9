#include "config/settings.h"

#include <algorithm>
#include <boost/algorithm/string/case_conv.hpp>
#include <boost/algorithm/string/predicate.hpp>
#include <boost/algorithm/string/replace.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <boost/regex.hpp>
#include <charconv>
#include <cmath>
#include <cstring>
#include <fstream>
#include <map>
#include <set>
#include <sstream>
#include <stdexcept>

#include "config/spelling.h"

namespace freebench {
namespace {

constexpr std::size_t kLargestFile = 1 << 20;
constexpr std::size_t kLongestText = 4096;

template <class Number>
bool parse_number(const std::string& typed, Number& number) {
  const std::string text = boost::trim_copy(typed);
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data() + (text.starts_with('+') ? 1 : 0), end, number);
  return error == std::errc() && stop == end;
}

/// YAML knows neither tabs nor no-break spaces between its signs, nor the `//` comment lines that editors
/// allow in JSON, but docs/options.md promises them. Text within quotes is the first alternative, and stays
/// as it is.
std::string with_plain_layout(const std::string& text) {
  if (text.find('\0') != std::string::npos) return text;  // UTF-16, which the parser decodes itself
  static const boost::regex layout(
      R"((^[ \t]*//[^\r\n]*+)|((?<![^\s:,[{\xA0\xBF])(?:"(?:[^"\\]++|\\.)*+"|'(?:[^']++|'')*+')|(?<!\S)#[^\r\n]*+))"
      R"(|(\r\n?)|(\xC2\xA0)|(\t))");
  return boost::regex_replace(text, layout, "(?2$2)(?3\n)(?4 )(?5  )", boost::format_all);
}

}  // namespace

Setting Setting::load(const std::filesystem::path& file, const std::string& option) {
  std::ifstream stream(file, std::ios::binary);
  std::string text(kLargestFile + 1, '\0');
  stream.read(text.data(), std::ssize(text));
  if (!stream.is_open() || stream.bad()) {
    throw std::invalid_argument(option + ": cannot read '" + file.string() + "' (" + std::strerror(errno) +
                                "); give the path of a YAML or JSON file");
  }
  text.resize(stream.gcount());
  if (text.size() > kLargestFile) {
    throw std::invalid_argument(option + ": '" + file.string() +
                                "' is larger than 1 MiB; is it the right file?");
  }
  try {
    return {file.string(), "", load_bounded(with_plain_layout(text)), 1};
  } catch (const YAML::Exception& error) {
    Setting(file.string(), "", {}, error.mark.line + 1).refuse("this is not YAML or JSON: " + error.msg);
  } catch (const std::length_error& error) {
    throw std::invalid_argument(option + ": '" + file.string() + "': " + error.what() +
                                "; write the values out plainly");
  }
}

Setting Setting::parse(std::string name, std::string_view text) {
  if (text.size() > kLargestFile)
    throw std::invalid_argument(name + ": the value is longer than 1 MiB; use globs and ranges");
  try {
    return {"", name, load_bounded(std::string(text)), 0};
  } catch (const YAML::Exception& error) {
    Setting("", std::move(name), {}, 0)
        .refuse("'" + std::string(text) + "' is not YAML or JSON: " + error.msg);
  } catch (const std::length_error& error) {
    throw std::invalid_argument(name + ": " + error.what() + "; use globs and ranges");
  }
}

void Setting::refuse(const std::string& problem) const {
  const std::string where = file_.empty() ? "" : file_ + ", line " + std::to_string(line_) + ": ";
  throw std::invalid_argument(where + (name_.empty() ? "" : name_ + ": ") + problem);
}

std::vector<Setting> Setting::entries(const std::vector<std::string>& keys) const {
  std::vector<Setting> entries;
  if (is_null()) return entries;
  if (!value_.IsMap()) refuse("expected `name: value` pairs");
  std::set<std::string> given;
  for (const auto& pair : value_) {
    const Setting entry(file_, boost::trim_copy(pair.first.Scalar()), pair.second,
                        pair.first.Mark().line + 1);
    if (!keys.empty() && std::ranges::count(keys, entry.name_) == 0) {
      entry.refuse("unknown option; " + suggest(entry.name_, keys));
    }
    if (!given.insert(entry.name_).second) entry.refuse("given twice; keep one");
    entries.push_back(entry);
  }
  return entries;
}

std::vector<Setting> Setting::items() const {
  std::vector<Setting> items;
  if (value_.IsSequence()) {
    for (const YAML::Node& item : value_) items.emplace_back(file_, name_, item, item.Mark().line + 1);
  } else if (!is_null()) {
    if (value_.IsScalar() && std::cmp_greater(std::ranges::count(value_.Scalar(), ','), kMostValues))
      refuse("it has more than 100,000 items; use globs and ranges");
    std::istringstream text(value_.IsScalar() ? boost::trim_copy(value_.Scalar()) : scalar("a list"));
    for (std::string item; std::getline(text, item, ',');)
      items.emplace_back(file_, name_, YAML::Node(item), line_);
  }
  return items;
}

std::string Setting::scalar(const char* expected) const {
  if (!value_.IsScalar()) {
    const char* container = value_.IsMap() ? "a map" : "a list";
    refuse(std::string("expected ") + expected + ", got " + (is_null() ? "nothing" : container));
  }
  if (value_.Scalar().size() > kLongestText)
    refuse("'" + value_.Scalar().substr(0, 20) +
           "...' is longer than 4,096 bytes; is a quote or a comma missing?");
  return boost::trim_copy(value_.Scalar());
}

void Setting::read(std::string& text) const {
  text = scalar("a text");
  if (text.empty()) refuse("expected a text, got an empty one");
}

void Setting::read(bool& flag) const {
  const std::string text = scalar("true or false");
  if (text == "0" || text == "1") {
    flag = text == "1";
  } else if (!YAML::convert<bool>::decode(YAML::Node(boost::to_lower_copy(text)), flag)) {
    refuse("expected true or false, got '" + text + "'");
  }
}

void Setting::read(double& number) const {
  const std::string text = scalar("a number");
  if (!parse_number(text, number) || !std::isfinite(number)) refuse("expected a number, got '" + text + "'");
}

void Setting::read(std::int64_t& number) const {
  const std::string text = scalar("a whole number");
  double real = 0;
  if (!parse_number(text, real) || real != std::floor(real) || std::abs(real) > 0x1p53) {
    refuse("expected a whole number, got '" + text + "'");
  }
  number = static_cast<std::int64_t>(real);
}

void Setting::read(std::vector<std::string>& texts) const {
  texts.clear();
  for (const Setting& item : items()) item.read(texts.emplace_back());
}

void Setting::read(std::vector<double>& numbers) const {
  numbers.clear();
  for (const Setting& item : items()) item.read(numbers.emplace_back());
}

void Setting::read(std::vector<Range>& ranges) const {
  ranges.clear();
  for (const Setting& item : items()) {
    const std::string text = item.scalar("a number or a range");
    const std::size_t dash = text.find('-');
    Range range(0);
    const bool parsed = parse_number(text.substr(0, dash), range.first) &&
                        parse_number(dash == std::string::npos ? text : text.substr(dash + 1), range.last);
    if (!parsed || range.last < range.first) {
      item.refuse("'" + text + "' is neither a number from 0 up nor a rising range such as 4-6");
    }
    ranges.push_back(range);
  }
}

void Setting::read(std::vector<Tolerance>& tolerances) const {
  tolerances.clear();
  for (const Setting& item : value_.IsMap() ? entries() : items()) {
    const std::string text = item.scalar("a number, or op=number");
    const std::size_t equals = text.find('=');
    Tolerance& tolerance = tolerances.emplace_back();
    if (value_.IsMap()) tolerance.ops = item.name_;
    if (equals != std::string::npos) tolerance.ops = boost::trim_copy(text.substr(0, equals));
    const bool in_percent = text.ends_with('%');
    if (!parse_number(text.substr(equals + 1, text.size() - (equals + 1) - (in_percent ? 1 : 0)),
                      tolerance.error)) {
      refuse("expected a relative error such as 0.01, 1% or softmax=0.1, got '" + text + "'");
    }
    if (in_percent) tolerance.error /= 100;
  }
}

void Setting::read(Size& size) const {
  const std::string text = scalar("a size");
  const std::size_t letters = std::min(text.find_first_not_of("0123456789. "), text.size());
  const std::map<std::string, double> units{{"", 1},     {"b", 1},        {"kb", 1e3},     {"mb", 1e6},
                                            {"gb", 1e9}, {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}};
  const auto unit = units.find(boost::to_lower_copy(text.substr(letters)));
  double number = 0;
  if (unit == units.end() || !parse_number(text.substr(0, letters), number) || number * unit->second < 1 ||
      number * unit->second > 0x1p59) {
    refuse("expected a size such as 500MB or 4GiB, got '" + text + "'");
  }
  size.bytes = static_cast<std::int64_t>(number * unit->second);
}

void Setting::read(Share& share) const {
  const std::string text = scalar("a share");
  const bool in_percent = text.ends_with('%');
  // A bare 5 is more likely meant as 5% than as 500%.
  if (!parse_number(text.substr(0, text.size() - (in_percent ? 1 : 0)), share.value) ||
      !std::isfinite(share.value) || share.value <= 0 || (!in_percent && share.value >= 1)) {
    refuse("expected a share above 0 such as 5% or 0.05, got '" + text + "'");
  }
  if (in_percent) share.value /= 100;
}

std::string Setting::choice(const std::vector<std::string>& choices) const {
  std::string text = scalar("one name");
  if (std::ranges::count(choices, text) > 0) return text;
  const auto found =
      std::ranges::find_if(choices, [&](const std::string& each) { return boost::iequals(each, text); });
  if (found == choices.end()) refuse("unknown value '" + text + "'; " + suggest(text, choices));
  return *found;
}

}  // namespace freebench
