// Precision lost in a 16-bit sum over ranks. See Note [Collectives are only looked at].
#pragma once

#include <functional>

#include "compare/precision.h"
#include "session/collectives.h"
#include "session/context.h"

namespace freebench {

struct ReductionJudge {
  /// Gives a function for the relative error that a tensor has now, to be called from the agenda. May be
  /// null.
  std::function<std::function<double()>(const at::Tensor&)> error_of;
  /// Runs work that uses the agenda.
  std::function<void(const std::function<void()>&)> exclusively;
  std::function<void(const Label&, const intercept::Operator&, const compare::Precision&, const Verdict&)>
      flag;
};

/// Null unless the transfer is such a sum and the options select it.
Collectives::OnArrival watch_reduction(Context& context, const intercept::Transfer& transfer,
                                       const ReductionJudge& judge);

}  // namespace freebench
