// Measures what a quantiser does to the program's own values.
#pragma once

#include <map>

#include "perturb/shadow/quantization.h"
#include "rules/quantization.h"

namespace freebench::handlers {

/// Use it within Shadow::exclusively.
class QuantizerCheck {
 public:
  struct Judged {
    rules::Quantizer quantizer;
    const Precision* format;
    std::optional<Label> blamed;  ///< if that is not the call itself
  };
  compare::Lazy<Judged> judge(const perturb::Quantization::Step& step, const Label& label,
                              compare::Readout* readout);

 private:
  struct Studied {
    double error = 0;
    double flushed = 0;
    QuantizationStudy study;
  };
  // A site is studied again only when it has got much worse. One line often quantises several tensors of a
  // module.
  std::map<std::tuple<const Place*, Stage, std::int64_t>, Studied> studied_;
};

}  // namespace freebench::handlers
