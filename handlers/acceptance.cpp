#include "handlers/acceptance.h"

#include <ranges>
#include <regex>

#include "common/attempt.h"
#include "report/findings.h"
#include "report/outcome.h"

namespace freebench::handlers {

const Acceptance::Line& Acceptance::line_at(const std::string& file, int number) const {
  {
    const std::scoped_lock lock(mutex_);
    if (const auto known = lines_.find({file, number}); known != lines_.end()) return known->second;
  }
  static const std::regex comment(R"(#\s*freebench\s*:\s*ignore\b\s*([^#]*?)\s*(#.*)?$)", std::regex::icase);
  SourceLine source;
  Outcome dropped;
  attempt(dropped, file, [&] { source = host_.source_line(file, number); });
  Line line{.package = source.package};
  if (std::smatch parts; std::regex_search(source.text, parts, comment)) {
    try {
      if (parts.length(1) > 0) line.conditions.emplace(parts.str(1));
      line.has_comment = true;
    } catch (const std::invalid_argument& error) {
      warn_("the comment at " + shown_line(file, number) + " accepts nothing, since " + error.what());
    }
  }
  const std::scoped_lock lock(mutex_);
  return lines_.try_emplace({file, number}, std::move(line)).first->second;
}

std::string Acceptance::accepted_by(const Label& label, Kind kind) const {
  const Place& place = *label.place;
  const std::string& package = package_of(place);
  for (const Suppression& each : entries_) {
    if (each.covers(label, kind, package)) return "ignore has '" + each.text() + "'";
  }
  // Nobody can comment on a package's line, so the user's own line that led there stands in for it.
  Frame own{place.file, place.line, {}};
  if (const auto* stack = label.stack != nullptr ? label.stack : place.stack;
      stack != nullptr && !package.empty()) {
    if (const Frame* caller = users_frame(*stack)) own = *caller;
  }
  const Line& line = line_at(own.file, own.line);
  const bool is_accepted =
      line.has_comment && (!line.conditions || line.conditions->covers(label, kind, package));
  return is_accepted ? "the comment at " + shown_line(own.file, own.line) + " says to ignore it" : "";
}

}  // namespace freebench::handlers
