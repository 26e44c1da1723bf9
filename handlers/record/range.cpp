#include "handlers/record/range.h"

#include <algorithm>

namespace freebench::record {
namespace {

std::string without_stage(std::string name) {
  for (const std::string_view stage : {".forward", ".backward"}) {
    if (const std::size_t at = name.rfind(stage); at != std::string::npos)
      return name.erase(at, stage.size());
  }
  return name;
}

}  // namespace

NamedRange::NamedRange(const std::vector<std::string>& names) {
  for (const std::string& name : names) bounds_.push_back({.given = name, .name = without_stage(name)});
}

bool NamedRange::begin(const std::string& call) {
  if (bounds_.empty()) return true;
  const std::string name = without_stage(call);
  const std::scoped_lock lock(mutex_);
  for (Bound& bound : bounds_) {
    if (bound.is(name)) bound.was_met = bound.has_begun = true;
  }
  return std::ranges::any_of(bounds_, &Bound::has_begun) && !std::ranges::all_of(bounds_, &Bound::has_ended);
}

void NamedRange::end(const std::string& call) {
  if (bounds_.empty()) return;
  const std::string name = without_stage(call);
  const std::scoped_lock lock(mutex_);
  for (Bound& bound : bounds_) bound.has_ended = bound.has_ended || bound.is(name);
}

void NamedRange::end_step() {
  const std::scoped_lock lock(mutex_);
  for (Bound& bound : bounds_) bound.has_begun = bound.has_ended = false;
}

std::vector<std::string> NamedRange::unmatched() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> names;
  for (const Bound& bound : bounds_) {
    if (!bound.was_met) names.push_back(bound.given);
  }
  return names;
}

}  // namespace freebench::record
