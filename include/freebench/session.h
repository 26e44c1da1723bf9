#pragma once

#include <ATen/core/Tensor.h>
#include <freebench/export.h>
#include <freebench/host.h>
#include <freebench/options.h>
#include <freebench/report.h>

#include <memory>
#include <source_location>

namespace freebench {

/// Watches the operators of the thread that creates it, and of its backward passes, for as long as it lives.
/// Create, pause, resume and finish it on one thread. Within a nested session the outer one sees nothing.
class FREEBENCH_API Session {
 public:
  /// Throws std::invalid_argument for a bad option or an `out` that cannot be written.
  /// Findings that `host` cannot locate carry `where`.
  explicit Session(const Options& options = {}, std::shared_ptr<Host> host = nullptr,
                   std::source_location where = std::source_location::current());
  ~Session();
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  /// Ends the current step.
  void step();

  /// Ends the current step too, but only in a program that never calls step().
  void optimizer_stepped();

  /// Gives the current step another number, as in a run that resumes from a checkpoint.
  void set_step(std::int64_t step);

  /// Calls between the two are neither checked nor counted.
  void pause();
  void resume();

  /// A copy of the tensor's twin, which under handler "fix" holds what its own dtype cannot. If it has no
  /// twin, a copy of itself.
  [[nodiscard]] at::Tensor wide_value(const at::Tensor& tensor) const;

  /// What has been found so far.
  [[nodiscard]] Report report() const;

  /// Stops watching, writes the report and prints the summary. The destructor does so if nobody else has.
  Report finish();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace freebench
