// Decides which findings the user has accepted: by the option `ignore`, or by a comment in the source.
#pragma once

#include <freebench/host.h>

#include <map>
#include <mutex>
#include <optional>

#include "config/suppression.h"

namespace freebench::handlers {

class Acceptance {
 public:
  Acceptance(const std::vector<std::string>& ignore, Host& host, std::function<void(const std::string&)> warn)
      : entries_(ignore.begin(), ignore.end()), host_(host), warn_(std::move(warn)) {}

  /// What accepts the fault, in words; empty if nothing does.
  [[nodiscard]] std::string accepted_by(const Label& label, Kind kind) const;
  [[nodiscard]] const std::string& package_of(const Place& place) const {
    return line_at(place.file, place.line).package;
  }

 private:
  struct Line {
    std::string package;
    bool has_comment = false;
    std::optional<Suppression> conditions;  ///< of that comment
  };
  const Line& line_at(const std::string& file, int number) const;

  std::vector<Suppression> entries_;
  Host& host_;
  std::function<void(const std::string&)> warn_;
  mutable std::mutex mutex_;
  mutable std::map<std::pair<std::string, int>, Line> lines_;
};

}  // namespace freebench::handlers
