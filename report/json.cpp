// report.json, written and read.
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

#include "report/files.h"
#include "report/records.h"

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
  } else if constexpr (std::is_floating_point_v<T>) {
    value = json == "inf" ? HUGE_VAL : json.get<double>();
  } else if constexpr (IsRecords<T>) {
    for (const Json& item : json.get_ref<const Json::array_t&>()) decode(item, value.emplace_back());
  } else {
    json.get_to(value);
  }
}

}  // namespace

std::string to_json(const Report& report) {
  return encode(report).dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + '\n';
}

Report read_report_file(const std::filesystem::path& file) {
  const auto refuse = [&](const std::string& problem) {
    return std::invalid_argument("'" + file.string() + "' " + problem);
  };
  std::ifstream stream(file);
  if (!stream || std::filesystem::is_directory(file))
    throw refuse("cannot be read; name a run's `out` folder or its report.json");
  Report report;
  try {
    const Json json = Json::parse(stream);
    if (!json.is_object() || !json.contains("format") || !json["format"].is_number_integer()) {
      throw refuse("is not a freebench report; name a run's `out` folder or its report.json");
    }
    if (json["format"] != report.format)
      throw refuse("has format " + json["format"].dump() + ", which needs a newer freebench");
    if (!json.contains("coverage"))
      throw refuse("is not a freebench report; name a run's `out` folder or its report.json");
    decode(json, report);
  } catch (const Json::parse_error& error) {
    const bool ends_early = error.byte > std::filesystem::file_size(file);
    throw refuse(ends_early ? "is truncated; copy it again, or repeat the run"
                            : "is not a freebench report, nor JSON");
  } catch (const Json::exception& error) {
    throw refuse(std::string("is damaged (") + error.what() + "); repeat the run");
  }
  return report;
}

}  // namespace freebench
