// Reads a waiting system call of the script's, and answers it from the overlay.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "overlay.h"

namespace freebench::guard {

struct Request {
  pid_t thread = 0;
  int number = 0;
  std::array<std::uint64_t, 6> arguments{};
};

struct Answer {
  /// What the call returns, or its negated error. Without one and without a file, the kernel makes the call.
  std::optional<std::int64_t> value;
  /// What it has opened.
  Descriptor file;
  bool closes_on_exec = false;
};

/// Those that name a file.
std::vector<int> guarded_calls();

/// Those that could change a file unseen. Programs do without them, as on an older kernel.
std::vector<int> refused_calls();

/// A change that cannot be understood fails, and is never left to the kernel.
Answer answer(const Request& request, Overlay& overlay);

}  // namespace freebench::guard
