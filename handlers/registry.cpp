#include <map>

#include "handlers/handler.h"

namespace freebench::handlers {
namespace {

const auto& makers() {
  static const std::map<std::string, decltype(&make_check)> table{
      {"check", make_check},
      {"fix", make_fix},
      {"preheat", make_preheat},
  };
  return table;
}

}  // namespace

std::unique_ptr<Handler> make_handler(const Options& options, Ledger& ledger, Agenda& agenda) {
  return makers().at(options.handler)(options, ledger, agenda);
}

std::vector<std::string> handler_names() {
  std::vector<std::string> names;
  for (const auto& [name, maker] : makers()) names.push_back(name);
  return names;
}

}  // namespace freebench::handlers
