// What is done with a call that ran twice.
#pragma once

#include <freebench/options.h>

#include <memory>
#include <string>
#include <vector>

#include "report/agenda.h"

namespace freebench::handlers {

struct Trial;

class Handler {
 public:
  virtual ~Handler() = default;

  /// Enters the call in the ledger as checked, unless it throws. May run on any thread.
  virtual void handle(Trial& trial) = 0;

  virtual void end_step() {}
};

std::unique_ptr<Handler> make_check(const Options& options, Ledger& ledger, Agenda& agenda);
std::unique_ptr<Handler> make_fix(const Options& options, Ledger& ledger, Agenda& agenda);
std::unique_ptr<Handler> make_preheat(const Options& options, Ledger& ledger, Agenda& agenda);

/// The one that `options.handler` names.
std::unique_ptr<Handler> make_handler(const Options& options, Ledger& ledger, Agenda& agenda);
std::vector<std::string> handler_names();

}  // namespace freebench::handlers
