// The option `between`.
#pragma once

#include <mutex>
#include <string>
#include <vector>

namespace freebench::record {

/// In each step it opens where either name begins, and closes where the other has ended. A name's stage says
/// nothing: a call's backward is recorded if the call is. Safe to use from several threads.
class NamedRange {
 public:
  /// With no names it is always open.
  explicit NamedRange(const std::vector<std::string>& names);

  /// Returns whether the call lies within the range.
  bool begin(const std::string& call);
  void end(const std::string& call);
  void end_step();

  /// The names that never came.
  [[nodiscard]] std::vector<std::string> unmatched() const;

 private:
  struct Bound {
    [[nodiscard]] bool is(const std::string& call) const { return call == name || call == "aten." + name; }

    std::string given;
    std::string name;
    bool was_met = false;
    bool has_begun = false;  // in this step, like the next
    bool has_ended = false;
  };

  mutable std::mutex mutex_;
  std::vector<Bound> bounds_;
};

}  // namespace freebench::record
