// The checker for handler "record". recorder.cpp has its operators, recorder_modules.cpp its modules and
// saved values.
#pragma once

#include <map>
#include <thread>

#include "record/blanks.h"
#include "record/range.h"
#include "record/readers.h"
#include "session/checker.h"
#include "session/collectives.h"

namespace freebench {

class Recorder final : public Checker {
 public:
  explicit Recorder(std::shared_ptr<Context> context);

  intercept::Interest interest_in(const intercept::Operator& op) override;
  void on_call(intercept::Call& call) override;

  void begin_module(const ModuleCall& call) override;
  void end_module(const c10::IValue& outputs) override;
  void save(const std::string& name, const c10::IValue& value, bool with_gradients) override;

  void flush() override;
  void end_step() override;
  [[nodiscard]] std::vector<std::string> idle_filters() const override;

 private:
  /// A call of an operator or a module that has begun.
  struct Open {
    std::string prefix;  // its name is this, its stage, and the next
    std::string suffix;
    bool is_recorded = false;
    bool selects_within = false;  // `ops` names this module, or one around it
    bool hides_within = false;
    bool writes_blank = false;
    std::string parent_prefix;
    std::string parent_suffix;
    const CallStack* stack = nullptr;
    record::Draft inputs;
    record::Draft marks;
    record::Draft place;
    std::vector<record::Source> sources;
    std::vector<record::Source> parameters;
    std::vector<std::string> parameter_names;
    std::uint64_t first_node = 0;

    [[nodiscard]] std::string name(const std::string& stage) const { return prefix + '.' + stage + suffix; }
    [[nodiscard]] record::Entry entry(const std::string& stage, record::Draft value) const;
  };

  /// Under msprobe's names, one call may be made of several operators. It is written when the next one
  /// begins.
  struct Last {
    Open call;
    record::Entry forward;
    std::weak_ptr<record::Gradients::Tapping> tapping;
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
  void add(record::Entry entry);
  void add_last(Thread& thread);
  void write_out(bool close);

  /// Why the call of this operator is not recorded. Otherwise it is begun.
  std::optional<Skip> begin_operator(const intercept::Operator& op, Open& call);
  void end_operator(const intercept::Call& call, Open open, std::vector<at::Tensor> written);
  Collectives::OnArrival record_transfer(const intercept::Transfer& transfer);
  /// Counts the calls of this name in this step.
  std::string next_count(const std::string& name);

  std::shared_ptr<Context> context_;
  Ledger& ledger_;
  bool records_operators_;
  record::Files files_;
  record::Describer describer_;
  record::Desk desk_;
  record::Gradients gradients_;
  record::NamedRange range_;
  record::Blanks blanks_;
  Collectives collectives_;
  std::recursive_mutex mutex_;  // for the two below, and each thread's `last`
  std::map<std::thread::id, Thread> threads_;
  std::map<std::string, std::int64_t> counts_;
};

}  // namespace freebench
