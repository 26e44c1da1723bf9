#include "handlers/record/json.h"

#include <boost/algorithm/string/replace.hpp>
#include <cmath>

namespace freebench::record {
namespace {

// The library writes these as null. So each is a binary value with its position here as the subtype.
constexpr std::array kNonFinite{"NaN", "Infinity", "-Infinity"};

/// Returns whether a NaN or an infinity is among the values.
bool fill_in_statistics(Json& value) {
  if (value.is_object() && value.contains("Max") && value["Max"].is_binary() &&
      !value["Max"].get_binary().has_subtype()) {
    Json whole = object();
    for (auto& [key, member] : value.get_ref<Json::object_t&>())
      member.is_binary() ? add_statistics(whole, *member.get_binary().summary)
                         : void(whole[key] = std::move(member));
    value = std::move(whole);
  }
  bool found = value.is_binary();
  if (!value.is_structured()) return found;
  for (Json& member : value) found = fill_in_statistics(member) || found;
  return found;
}

}  // namespace

Json object(std::size_t members) {
  Json made = Json::object();
  made.get_ref<Json::object_t&>().reserve(members);
  return made;
}

Json number(double value) {
  if (std::isfinite(value)) return value;
  return Json::binary({}, std::isnan(value) ? 0 : 1 + static_cast<int>(value < 0));
}

void add_statistics(Json& tensor, const compare::Lazy<compare::Summary>& summary) {
  if (!summary.is_ready()) {
    (tensor["Max"] = Json::binary({})).get_binary().summary = summary;
    return;
  }
  const compare::Moments& finite = summary->finite;
  tensor["Max"] = number(summary->max);
  tensor["Min"] = number(summary->min);
  tensor["Mean"] = number(summary->mean);
  tensor["Norm"] = number(summary->norm);
  tensor["nan_count"] = finite.nans;
  tensor["inf_count"] = finite.above + finite.below;
  if (finite.nans + finite.above + finite.below == 0 || finite.max < finite.min) return;
  tensor["Max_except_inf_nan"] = finite.max;
  tensor["Min_except_inf_nan"] = finite.min;
}

bool has_non_finite_tensor(const Json& value) {
  if (value.is_object() && value.contains("nan_count") && value["nan_count"].is_number())
    return value["nan_count"] != 0 || value["inf_count"] != 0;
  return value.is_structured() && std::ranges::any_of(value, has_non_finite_tensor);
}

std::string to_text(Json value) {
  const bool has_non_finite = fill_in_statistics(value);
  std::string text = value.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
  for (std::size_t i = 0; has_non_finite && i < kNonFinite.size(); ++i)
    boost::replace_all(text, Json::binary({}, i).dump(), kNonFinite.at(i));
  return text;
}

}  // namespace freebench::record
