#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <freebench/export.h>
#include <freebench/host.h>
#include <freebench/options.h>
#include <freebench/report.h>

#include <memory>
#include <source_location>

namespace freebench {

/// For handler "record". The values are tensors, numbers and texts, within lists and dicts.
struct ModuleCall {
  std::string type;  ///< such as "Linear"; its path is the one that the host locates
  /// If not empty, it takes the place of the path, and the call is recorded as a whole at any level.
  std::string name;
  c10::IValue arguments;   ///< a list
  c10::IValue keywords;    ///< a dict
  c10::IValue parameters;  ///< a dict of its own, without those of the modules within it
  /// It is a function that passes no dispatcher, and is recorded as an operator is, under the name in `type`.
  bool is_function = false;
};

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

  /// Before an optimizer's step, with a few of its weights. If they change and no operator writes them, the
  /// update is counted as unseen.
  void update_begins(std::span<const at::Tensor> weights);

  /// Gives the current step another number, as in a run that resumes from a checkpoint.
  void set_step(std::int64_t step);

  /// Calls between the two are neither checked nor counted.
  void pause();
  void resume();

  /// A copy of the tensor's twin, which under handler "fix" holds what its own dtype cannot. If it has no
  /// twin, a copy of itself.
  [[nodiscard]] at::Tensor wide_value(const at::Tensor& tensor) const;

  /// Whether this step is among those that the options select.
  [[nodiscard]] bool is_checking() const;

  /// Each begin needs its end, on the same thread. Under any handler but "record", these three do nothing.
  void begin_module(const ModuleCall& call);
  void end_module(const c10::IValue& outputs);
  /// Records a value in debug.json, and with `with_gradients` those of its tensors when backward brings them.
  void save(const std::string& name, const c10::IValue& value, bool with_gradients = true);

  /// The options' `out`, made absolute; or a folder within it, if another run was still writing there.
  [[nodiscard]] std::filesystem::path out() const;

  /// What has been found so far.
  [[nodiscard]] Report report() const;

  /// Stops watching, writes the report and prints the summary. The destructor does so if nobody else has.
  Report finish();

 private:
  friend struct Agreements;
  class State;
  std::unique_ptr<State> state_;
};

/// From now on, this thread's operators are watched by the newest session, whenever there is one.
FREEBENCH_API void watch_this_thread();

}  // namespace freebench
