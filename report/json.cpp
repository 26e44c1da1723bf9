// report.json. Its fields derive from one list per record.
#include <freebench/report.h>

#include <boost/hana/adapt_struct.hpp>
#include <boost/hana/concept/struct.hpp>
#include <boost/hana/for_each.hpp>
#include <boost/hana/fuse.hpp>
#include <cmath>
#include <nlohmann/json.hpp>

BOOST_HANA_ADAPT_STRUCT(freebench::Finding, kind, severity, api, stage, module, file, line, error, limit,
                        count, step, rank, dtype, shape, evidence, advice);
BOOST_HANA_ADAPT_STRUCT(freebench::Coverage, seen, checked, skipped, failed);
BOOST_HANA_ADAPT_STRUCT(freebench::ApiTotals, api, stage, checked, flagged, fixed, worst_error);
BOOST_HANA_ADAPT_STRUCT(freebench::Report, format, rank, steps, findings, coverage, apis, warnings);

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

std::string to_json(const Report& report) {
  return encode(report).dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + '\n';
}

}  // namespace freebench
