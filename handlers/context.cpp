#include "handlers/context.h"

#include "config/registered.h"
#include "report/outcome.h"

namespace freebench::handlers {

Context::Context(Options chosen, std::shared_ptr<Host> given, Place fallback)
    : options(std::move(chosen)),
      handler(registered::handler(options.handler)),
      host(std::move(given)),
      locator(*host, std::move(fallback)),
      report({.locate = [this] { return locator.here(); },
              .warn =
                  [this](const std::string& message) {
                    Outcome dropped;
                    attempt(dropped, message, [&] { host->warn(message); });
                  },
              .flagged =
                  [this](const Label& label, const Verdict& verdict) {
                    host->flagged({.call = label.alias + '.' + name_of(label.stage),
                                   .step = label.step,
                                   .index = verdict.index,
                                   .error = verdict.error,
                                   .sign_flipped = verdict.sign_flipped,
                                   .dtype = verdict.dtype,
                                   .shape = verdict.shape});
                  },
              .reproduce = [this](const Label& label,
                                  const Verdict& verdict) { return reproducers.write(label, verdict); },
              .accepted_by = [this](const Label& label,
                                    Kind kind) { return acceptance.accepted_by(label, kind); },
              .package_of = [this](const Place& place) { return acceptance.package_of(place); }}),
      output(options.out, report),
      queue(report),

      filter(options),
      reproducers(options, output),
      acceptance(options.ignore, *host, [this](const std::string& message) { report.warn(message); }),
      forward_(options.stage != "backward"),
      backward_(options.stage != "forward") {}

}  // namespace freebench::handlers
