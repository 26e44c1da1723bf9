// What the handlers of one session work with.
#pragma once

#include <freebench/host.h>
#include <freebench/options.h>

#include "common/traits.h"
#include "compare/deferred_queue.h"
#include "config/filter.h"
#include "handlers/acceptance.h"
#include "handlers/reproducers.h"
#include "intercept/leaves.h"
#include "intercept/locator.h"
#include "intercept/trace_host.h"
#include "report/report_builder.h"

namespace freebench::handlers {

class Context {
 public:
  /// `fallback` stands in where the host knows no line.
  Context(Options chosen, std::shared_ptr<Host> given, Place fallback);

  [[nodiscard]] bool checks(Stage stage) const { return stage == Stage::kForward ? forward_ : backward_; }

  /// Whether at least the checked steps are scanned for NaNs and infinities.
  [[nodiscard]] bool scans() const {
    return options.catch_nan || options.stop_on_nan || options.budget.value > 0;
  }

  const Options options;
  const HandlerTraits handler;
  const std::shared_ptr<Host> host;
  intercept::Locator locator;
  intercept::Leaves leaves;
  std::shared_ptr<intercept::TraceHost>
      trace_host;  ///< null unless the front traces; set before the first call
  ReportBuilder report;
  OutputFolder output;
  compare::DeferredQueue queue;  ///< whatever needs a measurement goes through it, to stay in order
  Filter filter;
  Reproducers reproducers;
  std::atomic<bool> wants_tape = false;        ///< of the next step, which then cannot defer
  std::atomic<bool> step_is_selected = false;  ///< by `steps`, `ranks` and the budget

  Acceptance acceptance;

 private:
  bool forward_;
  bool backward_;
};

}  // namespace freebench::handlers
