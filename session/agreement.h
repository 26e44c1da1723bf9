// `same` and `isolated`, for the Python front. The session must have the handler "trace", and be paused
// between the programs.
#pragma once

#include <freebench/session.h>

#include <functional>

#include "intercept/trace_host.h"

namespace freebench {

struct FREEBENCH_API Agreements {
  using Program = std::function<std::vector<at::Tensor>()>;

  static void same(Session& session, const Program& first, const Program& second);
  /// For a session with the option `trace`, before its first call.
  static void trace_with(Session& session, std::shared_ptr<intercept::TraceHost> host);

  /// A dense copy in float64 on the host, of the tensor or of its twin. Undefined if it has no plain values.
  static at::Tensor values_of(Session& session, const at::Tensor& tensor, bool is_twin);

  struct Mismatch {
    std::string file;
    int line = 0;
    std::string module;
    std::int64_t step = 0;
    std::string evidence;
    std::string advice;
  };

  /// Enters what the front has made of two traces.
  static void conclude(Session& session, Agreement agreement, const std::optional<Mismatch>& mismatch);

  static void isolated(Session& session, Program as_given, std::vector<Program> with_others_changed,
                       Program with_own_changed);
};

}  // namespace freebench
