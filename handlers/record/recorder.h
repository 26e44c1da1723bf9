// Handler "record": writes down what each call was given and gave. recorder.cpp has its operators,
// recorder_modules.cpp its modules and saved values.
#pragma once

#include <freebench/session.h>

#include <map>
#include <thread>

#include "handlers/handler.h"
#include "handlers/record/range.h"
#include "handlers/record/readers.h"
#include "handlers/record/uninitialised.h"

namespace freebench::record {

/// Any of its functions may run on any thread.
class Recorder {
 public:
  /// A call of an operator or a module that has begun.
  struct Open {
    std::string prefix;  // its name is this, its stage, and the next
    std::string suffix;
    bool is_recorded = false;
    bool selects_within = false;  // `ops` names this module, or one around it
    bool hides_within = false;
    bool writes_uninitialised = false;
    std::string parent_prefix;
    std::string parent_suffix;
    const CallStack* stack = nullptr;
    Json inputs = object(3);
    Json marks;
    Json place;
    std::vector<at::Tensor> written;
    std::vector<Source> sources;
    std::vector<Source> parameters;
    std::vector<std::string> parameter_names;
    std::uint64_t first_node = 0;

    [[nodiscard]] std::string name(const std::string& stage) const { return prefix + '.' + stage + suffix; }
    [[nodiscard]] Entry entry(const std::string& stage, Json value) const;
  };

  explicit Recorder(handlers::Context& context);

  /// Why no call of the operator is recorded now.
  [[nodiscard]] std::optional<Skip> ignores(const Operator& op) const;
  /// Before the real call: describes its inputs. Returns why it is not recorded.
  std::optional<Skip> begin_call(const intercept::Call& call, Open& open);
  /// After it: one of these two.
  void end_call(const intercept::Call& call, Open open);
  void on_skipped(const intercept::Call& call);
  intercept::Collectives::OnArrival on_transfer(const intercept::Transfer& transfer);

  /// See their namesakes in Session.
  void begin_module(const ModuleCall& call);
  void end_module(const c10::IValue& outputs);
  void save(const std::string& name, const c10::IValue& value, bool with_gradients);

  /// The session is being paused.
  void flush() { write_out(/*close=*/false); }
  void end_step();
  /// Warnings about filters of its own that have matched nothing.
  [[nodiscard]] std::vector<std::string> unmatched() const;

 private:
  /// Under msprobe's names, one call may be made of several operators. It is written when the next one
  /// begins.
  struct Last {
    Open call;
    Entry forward;
    std::weak_ptr<Gradients::Tapping> tapping;
  };

  struct Thread {
    std::vector<Open> modules;
    std::optional<Last> last;
  };

  Thread& this_thread();
  /// Fills in what operators and modules have alike.
  void begin(Open& call, const Place& place);
  /// Returns the forward entry, and what taps the backward one.
  Last end(Open call, const c10::IValue& outputs);
  void add(Entry entry);
  void add_last(Thread& thread);
  void write_out(bool close);

  /// Why the call of this operator is not recorded. Otherwise it is begun.
  std::optional<Skip> begin_operator(const Operator& op, Open& call);

  /// Each returns whether the call is recorded, and has then begun it.
  bool begin_whole_module(const ModuleCall& call, Open& open);
  bool begin_function(const ModuleCall& call, Open& open);

  /// Counts the calls of this name in this step.
  std::string next_count(const std::string& name);

  handlers::Context& context_;
  bool records_operators_;
  Files files_;
  Describer describer_;
  EntrySink sink_;
  Gradients gradients_;
  NamedRange range_;
  UninitialisedStorages uninitialised_;

  std::recursive_mutex mutex_;  // for the two below, and each thread's `last`
  std::map<std::thread::id, Thread> threads_;
  std::map<std::string, std::int64_t> counts_;
};

}  // namespace freebench::record
