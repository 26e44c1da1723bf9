// report.json, written and read.
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "common/files.h"
#include "report/accuracy_line.h"
#include "report/fields.h"
#include "report/findings.h"
#include "report/missed.h"
#include "report/run_files.h"

namespace freebench {
namespace {

using Json = nlohmann::ordered_json;

template <class T>
concept IsRecords = IsRecord<typename T::value_type>;

template <class T>
Json encode(const T& value) {
  if constexpr (IsRecord<T>) {
    Json object = Json::object();
    for_each_field(value, [&](const char* name, const auto& field) { object[name] = encode(field); });
    return object;
  } else if constexpr (std::is_same_v<T, std::optional<double>>) {
    return value ? encode(*value) : Json();
  } else if constexpr (std::is_floating_point_v<T>) {
    return std::isfinite(value) ? Json(value) : Json("inf");  // JSON has no infinity
  } else if constexpr (IsRecords<T>) {
    Json array = Json::array();
    for (const auto& item : value) array.push_back(encode(item));
    return array;
  } else {
    return Json(value);
  }
}

/// A field that the file lacks keeps its default, so that fields can be added within one format.
template <class T>
void decode(const Json& json, T& value) {
  if constexpr (IsRecord<T>) {
    const auto& object = json.get_ref<const Json::object_t&>();
    for_each_field(value, [&](const char* name, auto& field) {
      if (const auto found = object.find(name); found != object.end()) decode(found->second, field);
    });
  } else if constexpr (std::is_same_v<T, std::optional<double>>) {
    if (!json.is_null()) decode(json, value.emplace());
  } else if constexpr (std::is_floating_point_v<T>) {
    value = json == "inf" ? HUGE_VAL : json.get<double>();
  } else if constexpr (IsRecords<T>) {
    for (const Json& item : json.get_ref<const Json::array_t&>()) decode(item, value.emplace_back());
  } else {
    json.get_to(value);
  }
}

/// Copying a value recurses into it, so the depth is checked before the text is parsed.
bool is_nested_too_deep(std::string_view text) {
  constexpr int kDeepest = 32;
  int depth = 0;
  bool is_quoted = false;
  for (std::size_t i = 0; i < text.size() && depth <= kDeepest; ++i) {
    if (is_quoted && text[i] == '\\') {
      ++i;
    } else if (text[i] == '"') {
      is_quoted = !is_quoted;
    } else if (!is_quoted) {
      depth += (text[i] == '[' || text[i] == '{' ? 1 : 0) - (text[i] == ']' || text[i] == '}' ? 1 : 0);
    }
  }
  return depth > kDeepest;
}

/// Nothing unless it is a regular file of at most 1 GiB.
std::optional<std::string> content_of(const std::filesystem::path& file) {
  std::error_code error;
  const std::uintmax_t size = std::filesystem::file_size(file, error);
  if (error || size > 1 << 30) return std::nullopt;
  std::string text(size, '\0');
  std::ifstream stream(file, std::ios::binary);
  stream.read(text.data(), std::ssize(text));
  text.resize(stream.gcount());
  return stream.is_open() ? std::optional(std::move(text)) : std::nullopt;
}

void update(std::vector<Finding>& known, const std::vector<Finding>& changed) {
  for (const Finding& now : changed) {
    const auto found = std::ranges::find_if(known, [&](const Finding& each) {
      // A site's kind may change, and then so may the finding that stands for it.
      const bool shares_a_site =
          each.module == now.module || std::ranges::count(now.modules, each.module) > 0;
      return shares_a_site && each.line == now.line && each.file == now.file && each.stage == now.stage &&
             each.layer == now.layer && operator_of(each) == operator_of(now);
    });
    (found != known.end() ? *found : known.emplace_back()) = now;
  }
}

/// Its last line may have been cut off.
void add_journal(const std::filesystem::path& file, Report& report) {
  std::istringstream lines(content_of(file).value_or(""));
  for (std::string line; std::getline(lines, line);) {
    if (is_nested_too_deep(line) || !Json::accept(line)) continue;
    report.headline.clear();
    Report progress;
    decode(Json::parse(line), progress);
    if (progress.format != report.format || progress.steps <= report.steps) continue;
    report.steps = progress.steps;
    report.coverage = progress.coverage;
    report.sampling = progress.sampling;
    report.memory = progress.memory;
    report.harm = progress.harm;
    if (!progress.warnings.empty()) report.warnings = progress.warnings;
    update(report.findings, progress.findings);
    update(report.notes, progress.notes);
    for (const Accuracy& each : progress.accuracy) {
      if (report.accuracy.empty() || each.step > report.accuracy.back().step) report.accuracy.push_back(each);
    }
  }
  sort_worst_first(report.findings);
  sort_worst_first(report.notes);
}

}  // namespace

std::string to_json_line(const Report& report) {
  return encode(report).dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + '\n';
}

std::string to_json(const Report& report) {
  Json json = encode(report);
  if (report.headline.empty()) json["headline"] = accuracy_line(report);
  json["missed"] = missed_in(report);
  return json.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + '\n';
}

Report read_report_file(const std::filesystem::path& file) {
  const auto refuse = [&](const std::string& problem) {
    return std::invalid_argument("'" + file.string() + "' " + problem);
  };
  const std::optional<std::string> text = content_of(file);
  if (!text && std::filesystem::is_regular_file(file))
    throw refuse("cannot be read, or is larger than 1 GiB; is it the right file?");
  if (!text) throw refuse("cannot be read; name a run's `out` folder or its report.json");
  if (is_nested_too_deep(*text)) throw refuse("is nested more than 32 deep, so it is not a freebench report");
  Report report;
  try {
    const Json json = Json::parse(*text);
    if (!json.is_object() || !json.contains("format") || !json["format"].is_number_integer()) {
      throw refuse("is not a freebench report; name a run's `out` folder or its report.json");
    }
    if (json["format"] != report.format)
      throw refuse("has format " + json["format"].dump() + ", which needs a newer freebench");
    if (!json.contains("coverage"))
      throw refuse("is not a freebench report; name a run's `out` folder or its report.json");
    decode(json, report);
    if (!report.complete && report.merged.empty() && file == report_in(file.parent_path()))
      add_journal(journal_in(file.parent_path(), /*is_beside_report=*/true), report);
  } catch (const Json::parse_error& error) {
    const bool ends_early = error.byte > text->size();
    throw refuse(ends_early ? "is truncated; copy it again, or repeat the run"
                            : "is not a freebench report, nor JSON");
  } catch (const Json::exception& error) {
    throw refuse(std::string("is damaged (") + error.what() + "); repeat the run");
  }
  return report;
}

}  // namespace freebench
