// report.json. Its fields derive from one list per record.
#include <freebench/report.h>

#include <boost/hana/accessors.hpp>
#include <boost/hana/adapt_struct.hpp>
#include <boost/hana/concept/struct.hpp>
#include <boost/hana/for_each.hpp>
#include <boost/hana/fuse.hpp>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

#include "report/files.h"

BOOST_HANA_ADAPT_STRUCT(freebench::Finding, kind, severity, api, stage, module, file, line, error, limit,
                        count, step, rank, dtype, shape, input, evidence, advice, path, reached,
                        wide_run_shares_it);
BOOST_HANA_ADAPT_STRUCT(freebench::PathStep, role, api, module, file, line);
BOOST_HANA_ADAPT_STRUCT(freebench::Coverage, seen, checked, skipped, failed, twins_dropped);
BOOST_HANA_ADAPT_STRUCT(freebench::ApiTotals, api, stage, checked, flagged, fixed, moved, worst_error);
BOOST_HANA_ADAPT_STRUCT(freebench::Report, format, rank, steps, dtype, findings, notes, coverage, apis,
                        limits, warnings);
BOOST_HANA_ADAPT_STRUCT(freebench::LearntLimit, api, stage, dtype, limit, frozen);

namespace freebench {
namespace {

namespace hana = boost::hana;
using Json = nlohmann::ordered_json;

template <class T>
Json encode(const T& value) {
  if constexpr (hana::Struct<T>::value) {
    Json object = Json::object();
    hana::for_each(value,
                   hana::fuse([&](auto name, const auto& field) { object[name.c_str()] = encode(field); }));
    return object;
  } else if constexpr (std::is_floating_point_v<T>) {
    return std::isfinite(value) ? Json(value) : Json("inf");  // JSON has no infinity
  } else if constexpr (requires { requires hana::Struct<typename T::value_type>::value; }) {
    Json array = Json::array();
    for (const auto& item : value) array.push_back(encode(item));
    return array;
  } else {
    return Json(value);
  }
}

}  // namespace

std::vector<LearntLimit> read_limits(const std::filesystem::path& file) {
  const auto refuse = [&](const std::string& problem) {
    return std::invalid_argument("limits: '" + file.string() + "' " + problem +
                                 "; name the report.json of a run with handler preheat");
  };
  std::ifstream stream(file);
  if (!stream || std::filesystem::is_directory(file)) throw refuse("cannot be read");
  std::vector<LearntLimit> limits;
  try {
    const Json report = Json::parse(stream);
    if (report.at("format") != Report().format) {
      throw refuse("has format " + report.at("format").dump() + ", which needs a newer freebench");
    }
    for (const Json& record : report.at("limits")) {
      LearntLimit& limit = limits.emplace_back();
      hana::for_each(hana::accessors<LearntLimit>(), hana::fuse([&](auto name, auto member) {
                       record.at(name.c_str()).get_to(member(limit));
                     }));
    }
  } catch (const Json::exception& error) {
    throw refuse(std::string("is not a whole freebench report (") + error.what() + ')');
  }
  if (limits.empty()) throw refuse("holds no limits");
  return limits;
}

std::string to_json(const Report& report) {
  return encode(report).dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + '\n';
}

}  // namespace freebench
