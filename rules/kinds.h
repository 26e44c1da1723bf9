// The one classifier: each detector says what it has seen, and classify() names the fault.
#pragma once

#include "common/kind.h"

namespace freebench::rules {

struct Symptoms {
  bool varies = false;            ///< a repeat on the same inputs gave another result
  bool moved_by_noise = false;    ///< the second run is no wider, and only its inputs differ a little
  bool exceeds_range = false;     ///< a value, or one on the way to it, is too large for its dtype
  bool underflows = false;        ///< most of the error comes from values below their dtype's normal range
  bool is_non_finite = false;     ///< there is a NaN or an infinity
  bool loses_increments = false;  ///< small terms vanish in a large total
  bool amplifies = false;         ///< a solver or a recurrence multiplies the error
  bool cancels = false;           ///< terms of opposite signs cancel
  bool is_own = false;            ///< the operator is inexact on the very inputs that it had
  bool is_compiled = false;       ///< the same graph, run operator by operator, does not have it
  bool is_quantized = false;      ///< it arises where values are scaled into a format of few bits
  bool is_not_slope = false;      ///< a hand-written backward is not the derivative of its forward
};

Kind classify(const Symptoms& symptoms);

}  // namespace freebench::rules
