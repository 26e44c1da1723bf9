// Places and explanations for code that the stack does not show.
#pragma once

#include <freebench/report.h>

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/kind.h"

namespace freebench {

/// A line of a compiled graph or of a kernel.
struct Source {
  std::string file;
  int line = 0;
  std::string module;  ///< within the one that is running
  bool is_in_module = false;
  std::vector<Frame> stack;  ///< from the call of the graph or the kernel down to the line
  // For a framework whose calls the host counts, and whose backward passes torch does not see.
  std::optional<std::int64_t> ordinal;
  bool is_backward = false;
};

/// What has been learnt about a fault within an opaque call.
struct Explanation {
  std::optional<Source> source;
  std::string evidence;
  std::optional<Kind> kind;  ///< if its experiments tell more than the call as a whole did
  bool has_script = false;
};

/// For a script that shows a fault, with its data in a .safetensors file beside it.
struct ScriptPlace {
  std::filesystem::path file;  ///< empty if no script is wanted
  std::int64_t room = 0;       ///< in bytes, for both
};

/// It may be slow.
using Explain = std::function<Explanation(const ScriptPlace& script)>;

}  // namespace freebench
