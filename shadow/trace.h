// What a twin knows about the error of its tensor.
#pragma once

#include <c10/core/StorageImpl.h>

#include <limits>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "compare/precision.h"
#include "compare/readout.h"
#include "intercept/operator.h"
#include "report/label.h"
#include "report/verdict.h"

namespace freebench::shadow {

/// One kernel call. `label` names the user's call that it was part of.
struct Kernel {
  Label label;
  const intercept::Operator* op;
  const intercept::Operator* outer;  ///< the operator that `label` names
  const compare::Precision* precision;
};
using KernelRef = std::shared_ptr<const Kernel>;

/// An error beyond ordinary rounding, and its story. Every tensor that it spoils points to it.
struct Cause {
  Kind kind = Kind::kRounding;
  KernelRef origin;
  KernelRef decision;  ///< where it flipped a choice, if it did
  KernelRef grew;      ///< where it was first beyond ordinary
  double error = 0;    ///< there
  double gain = 0;     ///< the factor by which it grew there
  double peak = 0;     ///< the largest that it has been
  std::vector<std::int64_t> shape;
  std::string evidence;

  bool is_own = false;     ///< the kernel shows it on its real inputs, with no error coming in
  bool is_shared = false;  ///< a wider run has it too
  /// It comes from rounded inputs cancelling in backward, as happens in every gradient that is nearly zero.
  bool is_gradient_noise = false;
  /// Keeping it is not enough to count: it is an infinity that was used harmlessly, or a NaN from outside.
  bool may_be_deliberate = false;
  bool was_handed = false;              ///< it is, or may be, a NaN that was there before this step
  bool needs_non_finite_input = false;  ///< the call was handed a NaN or an infinity that has no cause
  bool is_unexplained = false;  ///< its tensors were gone, so no experiment could tell its kind and origin
  std::string excuse;           ///< why it is a note, whatever it reaches

  std::shared_ptr<const Recording> recording;  ///< of `origin`, if the fault lies in that call alone

  std::set<std::string> reached;
  double effect = 0;  ///< the largest error that it left in what it reached
  double limit = 0;
};

/// A tensor from before this step, which is being moved by small steps.
struct Update {
  c10::weak_intrusive_ptr<c10::StorageImpl> source;
  std::size_t elements;
  compare::Later<std::vector<double>> before;  ///< a sample of its values
  std::vector<std::int64_t> shape;
  const Place* owner;  ///< where forward used it, if it did
};

/// A line that keeps coming back on the error's path.
struct Loop {
  KernelRef mark;
  int turns = 0;
  int since_mark = 0;
  int patience =
      2;  ///< calls to wait for the mark before trying another; it doubles, as in Brent's cycle search
  double first_error = 0;
  KernelRef absorbed_at;
};

struct Trace {
  /// A step that defers cannot drop a twin by what it measures, and marks it instead.
  enum class Standing : std::uint8_t {
    kTraced,
    kSame,  ///< the twin holds the program's own integers
    kLost,  ///< the twin went over an edge that the program did not
  };
  Standing standing = Standing::kTraced;
  double error = 0;  ///< relative to the twin, over the finite values; for integers, the share that differs
  double absolute = 0;  ///< the norm of the difference
  double norm = 0;      ///< of the twin
  std::int64_t count = 0;
  /// The largest error on the way here that plain rounding explains.
  double ordinary = 0;
  const compare::Precision* precision = nullptr;  ///< the coarsest on the way here
  bool has_nan = false;
  bool has_infinity = false;
  /// It is nearly zero, so its relative error means nothing; on the scale of its operands the error is
  /// ordinary.
  bool is_noise = false;

  std::shared_ptr<Cause> cause;
  KernelRef origin;             ///< the rounding that most of the error comes from
  bool origin_cancels = false;  ///< it is no rounding but a sum that magnified earlier ones
  KernelRef flushed_at;         ///< where its wrongly zero values underflowed
  KernelRef decision;           ///< for integers: where they came to differ
  Loop loop;
  std::shared_ptr<const Update> update;
  KernelRef moved_at;  ///< the call of the update that added the most error
  double moved_error = 0;

  /// What the result adds to its operator's totals.
  [[nodiscard]] double reported_error() const {
    if (cause && !is_finite()) return std::numeric_limits<double>::infinity();
    return is_noise ? 0 : error;
  }

  [[nodiscard]] bool is_finite() const { return !has_nan && !has_infinity; }
};

}  // namespace freebench::shadow
