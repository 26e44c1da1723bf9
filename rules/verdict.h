// What was wrong with one call.
#pragma once

#include <freebench/report.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/kind.h"
#include "common/label.h"

namespace freebench {

class CallSnapshot;

struct Verdict {
  Kind kind = Kind::kRounding;
  double error = 0;
  double limit = 0;
  std::string_view dtype;  ///< static text
  std::vector<std::int64_t> shape;
  std::string evidence;
  std::size_t index = 0;  ///< which result it was
  std::string input;
  bool sign_flipped = false;
  std::vector<PathStep> path;
  std::vector<std::string> reached;
  std::string excuse;      ///< if not empty, it is only a note, for this reason
  std::string gain;        ///< a sentence on what a repair would gain, if that is known
  bool is_shared = false;  ///< see Finding::wide_run_shares_it
  bool is_minor = false;   ///< its severity is low, whatever its error
  std::string advice;      ///< if a measurement has given better advice than the table
  std::string script;      ///< a reproducer that has been written, as a path within `out`

  /// Gives the inputs of the call, if the fault lies in that call alone.
  std::function<std::shared_ptr<const CallSnapshot>(const Label&)> record;
};

/// Whether the fault is one of those that a loss scale mends, all at once.
inline bool lacks_loss_scale(Kind kind, std::string_view dtype, Stage stage) {
  return kind == Kind::kUnderflow && dtype == "float16" && stage == Stage::kBackward;
}

/// "low", "medium" or "high".
const char* severity_of(double error, bool is_minor = false);

/// One sentence on what to change, for a fault of this kind in an operator such as "aten.softmax".
std::string advice_for(Kind kind, const std::string& op, std::string_view dtype,
                       Stage stage = Stage::kForward);

/// What the user of an installed package can do without editing it; empty if `package` is.
std::string workaround_for(const Verdict& verdict, const std::string& package);

}  // namespace freebench
