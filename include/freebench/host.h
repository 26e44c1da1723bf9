// What the engine asks of the program around it. The Python front is one Host; C++ programs get the default.
#pragma once

#include <freebench/export.h>
#include <freebench/report.h>

#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <optional>
#include <source_location>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace at {
class Tensor;
}

namespace freebench {

/// Where the calling thread is in the user's program. The views must last until that thread's next locate().
struct Location {
  std::string_view file;
  int line = 0;
  std::string_view module;
  /// If a backward pass is running: this is only where the program waits for it, not code that it calls.
  bool awaits_backward = false;
  bool is_checkpointed = false;  ///< within a backward pass, that means that forward work is being repeated
  bool is_in_module = false;     ///< also in the outermost, whose name is empty
  const std::vector<Frame>* stack = nullptr;  ///< outermost first; it must last as long as the host
};

/// One result of one call that failed its check. The views last until the host returns.
struct FlaggedResult {
  std::string_view call;  ///< its alias, count and stage
  std::int64_t step;
  std::size_t index;  ///< among the call's results, or in backward among its tensor arguments
  double error;
  bool sign_flipped;
  std::string_view dtype;
  std::span<const std::int64_t> shape;
};

struct CallStack {
  std::vector<std::string> frames;  ///< innermost first
  std::string phase;                ///< "optimizer", "clipping", or empty
};

struct SourceLine {
  std::string text;
  std::string package;  ///< the installed one that the file belongs to, with its version; or empty
};

class FREEBENCH_API Host {
 public:
  virtual ~Host() = default;

  /// By default, the innermost Scope.
  virtual Location locate();

  /// The rank in a distributed job, or nothing outside one. By default, the environment variable RANK.
  virtual std::optional<int> rank();

  /// Another name for the forward call in progress, with its count, such as "Torch.matmul.0". If it is not
  /// empty, the option `ops` is matched against it alone, and the call's failed results go to flagged().
  virtual std::string alias(const std::string& /*op*/, std::int64_t /*step*/) { return {}; }
  /// Whether alias() is to be asked.
  [[nodiscard]] virtual bool has_aliases() const { return false; }
  virtual void flagged(const FlaggedResult& /*result*/) {}

  /// What holds calls that never reach the engine, such as compiled graphs, with how many there have been.
  virtual std::map<std::string, std::int64_t> unseen() { return {}; }

  /// Runs `wait`, which blocks until another thread has done some work. A host with a lock of its own that
  /// such work may need lets go of that meanwhile.
  virtual void let_others_run(const std::function<void()>& wait) { wait(); }

  /// Runs `proceed`, a call on a tensor subclass. torch hides the calls that the subclass makes from the
  /// engine; a host that can, shows them.
  virtual void within_subclass(const std::function<void()>& proceed) { proceed(); }

  /// For handler "record": the calls that led here. The result must last as long as the host; null if
  /// unknown.
  virtual const CallStack* stack() { return nullptr; }

  /// Both write to standard error by default. What they throw is dropped, unless it is an interrupt.
  virtual void warn(const std::string& message);
  virtual void print(const std::string& text);

  /// How many ranks of this process's job run on this machine; 0 if that is not known.
  virtual int local_ranks() { return 0; }

  /// Whether prepare_out() was called for this run, so that what lies in `out` is its other processes'.
  virtual bool has_prepared_out() { return false; }

  /// Whether the engine may leave the dispatcher during steps that it does not check. Compiled code notices
  /// that.
  virtual bool may_unhook() { return true; }

  using ParameterVisitor =
      std::function<void(const std::string& module, std::string_view name, const at::Tensor&)>;
  /// Without any, a step's gradient is whatever its backward passes leave behind.
  virtual void for_each_parameter(const ParameterVisitor& /*visit*/) {}

  using InputVisitor = std::function<void(const std::string& name, const at::Tensor&)>;
  /// For catch_nan: the tensors that the outermost running module was called with.
  virtual void for_each_input(const InputVisitor& /*visit*/) {}

  /// For stop_on_nan. What it throws leaves the operator, or Session::step: by default, std::range_error.
  virtual void stop(const std::string& message);

  /// Figures of one step, such as "freebench/gradient_error". A step may come more than once, with others.
  virtual void log(std::int64_t /*step*/, const std::map<std::string, double>& /*scalars*/) {}

  /// For handler "record": "pytorch" or "mindspore", in whose spelling the record is written.
  virtual std::string framework() { return "pytorch"; }

  /// Before a custom operator, which may be written in the host's language. The result is asked after it,
  /// unless it is null, whether the operator has changed any state there. It is then not run again.
  virtual std::function<bool()> note_state() { return nullptr; }

  /// The limits of a dtype, such as "eps" or "max", that the code which makes the call at this line takes
  /// from torch.finfo.
  virtual std::vector<std::string> limits_in_use(std::string_view /*file*/, int /*line*/) { return {}; }

  /// Visits the tensors that the program itself refers to, and not only autograd. Returns false if it cannot.
  virtual bool for_each_held_tensor(const std::function<void(const at::Tensor&)>& /*visit*/) { return false; }

  /// For a line that has a finding. It is asked once.
  virtual SourceLine source_line(std::string_view /*file*/, int /*line*/) { return {}; }
};

/// An interrupt, such as Ctrl-C, is the program's even when it arises within freebench's work: it is thrown
/// when the operator or Session::step returns. `test` is asked of each exception that freebench catches, and
/// returns the one to throw, or null.
FREEBENCH_API void set_interrupt_test(std::exception_ptr (*test)(const std::exception&));
/// Throws the interrupt that this thread has kept, if any. Session::finish does not.
FREEBENCH_API void throw_interrupt();

/// Names a stretch of a C++ program. Findings within it carry its line, and the names of the enclosing
/// scopes, joined by dots, as their module.
class FREEBENCH_API Scope {
 public:
  explicit Scope(std::string_view module, std::source_location where = std::source_location::current());
  ~Scope();
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

 private:
  friend class Host;
  std::string path_;
  std::source_location where_;
  const Scope* outer_;
  bool in_backward_;
};

}  // namespace freebench
