#include "config/suppression.h"

#include <boost/algorithm/string/predicate.hpp>
#include <map>
#include <sstream>
#include <stdexcept>

#include "common/patterns.h"
#include "config/spelling.h"

namespace freebench {

Suppression::Suppression(const std::string& text) : text_(text) {
  const auto refuse = [&](const std::string& problem) {
    return std::invalid_argument(
        "'" + text + "' " + problem +
        "; write conditions such as `model.py:42`, `module=layers.*`, `op=softmax`, `kind=rounding` "
        "or `package=timm`");
  };
  std::string file;
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    if (std::string number; word == "Cell" && words >> number) word += ' ' + number;  // of a notebook
    const std::size_t equals = word.find('=');
    const std::string key = equals == std::string::npos ? "file" : word.substr(0, equals);
    const std::map<std::string, std::string*> slots{
        {"file", &file}, {"module", &module_}, {"op", &op_}, {"kind", &kind_}, {"package", &package_}};
    const auto slot = slots.find(key);
    if (slot == slots.end()) throw refuse("has the unknown condition '" + key + "'");
    if (!slot->second->empty()) throw refuse("gives " + key + " twice");
    *slot->second = word.substr(equals + 1);
  }
  if ((file + module_ + op_ + kind_ + package_).empty()) throw refuse("has no condition");
  if (!file.empty()) lines_.emplace(file);
  if (!kind_.empty() && std::ranges::count(kKindNames, kind_) == 0)
    throw refuse("has the unknown kind '" + kind_ + "' (" +
                 suggest(kind_, {kKindNames.begin(), kKindNames.end()}) + ')');
}

bool Suppression::covers(const Label& label, Kind kind, const std::string& package) const {
  const Place& place = *label.place;
  return (!lines_ || lines_->holds(place)) && (module_.empty() || matches_module(module_, place.module)) &&
         (op_.empty() || matches_operator(op_, *label.op)) && (kind_.empty() || kind_ == name_of(kind)) &&
         (package_.empty() || boost::istarts_with(package, package_ + ' '));
}

}  // namespace freebench
