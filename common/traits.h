// What decides which layers and handlers go together. config/options.cpp refuses the rest.
#pragma once

#include <freebench/expectation.h>

namespace freebench {

struct LayerTraits {
  Expectation expectation;
  bool carries_errors = false;  ///< its results are the inputs of its later runs
};

struct HandlerTraits {
  bool runs_again = true;     ///< it needs a second run
  bool substitutes = false;   ///< it writes the second result over the first
  bool learns_ratio = false;  ///< it decides by what it measures, call by call
  bool only_checks = false;   ///< so any steps will do, and several layers
  bool is_internal = false;   ///< the front drives it, so it is not offered among the options
};

}  // namespace freebench
