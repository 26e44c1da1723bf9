// `same` and `isolated`, for the Python front. The session must have the handler "trace", and be paused
// between the programs.
#pragma once

#include <freebench/session.h>

#include <functional>

namespace freebench {

struct FREEBENCH_API Agreements {
  using Program = std::function<std::vector<at::Tensor>()>;

  static void same(Session& session, const Program& first, const Program& second);
  static void isolated(Session& session, Program as_given, std::vector<Program> with_others_changed,
                       Program with_own_changed);
};

}  // namespace freebench
