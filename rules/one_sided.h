// A kernel that cuts its results off, where it should round them, errs by less than a rounding, and always to
// one side. No tolerance shows that; the signs do.
#pragma once

#include <map>
#include <optional>

#include "common/measures.h"
#include "common/precision.h"
#include "rules/verdict.h"

namespace freebench::rules {

class OneSidedErrors {
 public:
  /// `own` is a call's own error. The calls of one operator at one line count together, in whatever module.
  std::optional<Verdict> add(const Label& label, const Distance& own, const Precision& precision);

 private:
  struct Signs {
    int calls = 0;
    int sum = 0;
  };
  std::map<std::tuple<const std::string*, Stage, std::string, int, const Precision*>, Signs> signs_;
};

}  // namespace freebench::rules
