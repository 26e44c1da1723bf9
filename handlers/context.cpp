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
              .ignored_by = [this](const Label& label, Kind kind) { return ignored_by(label, kind); }}),
      output(options.out, report),
      queue(report),

      filter(options),
      reproducers(options, output),
      suppressions_(options.ignore.begin(), options.ignore.end()),
      forward_(options.stage != "backward"),
      backward_(options.stage != "forward") {}

std::string Context::ignored_by(const Label& label, Kind kind) const {
  const auto found =
      std::ranges::find_if(suppressions_, [&](const Suppression& each) { return each.covers(label, kind); });
  return found == suppressions_.end() ? std::string() : found->text();
}

}  // namespace freebench::handlers
