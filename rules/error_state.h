// What a twin knows about the error of its tensor.
#pragma once

#include <limits>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "common/label.h"
#include "common/operator.h"
#include "common/precision.h"
#include "common/source.h"
#include "rules/nan_origins.h"

namespace freebench::handlers {
struct Update;
}

namespace freebench::rules {

/// One kernel call. `label` names the user's call that it was part of.
struct Kernel {
  Label label;
  const Operator* op;
  const Operator* outer;  ///< the operator that `label` names
  const Precision* precision;
};
using KernelRef = std::shared_ptr<const Kernel>;

/// An error beyond ordinary rounding. Every tensor that it taints points to it.
struct Cause {
  Kind kind = Kind::kRounding;
  KernelRef origin;
  KernelRef decision;      ///< where it flipped a choice, if it did
  KernelRef amplified_at;  ///< where it was first beyond ordinary
  double error = 0;        ///< there
  double gain = 0;         ///< the factor by which it grew there
  double peak = 0;         ///< the largest that it has been
  std::vector<std::int64_t> shape;
  std::string evidence;

  bool is_own = false;     ///< the kernel shows it on its real inputs, with no error coming in
  bool is_shared = false;  ///< a wider run has it too
  /// It comes from rounded inputs cancelling in backward, as happens in every gradient that is nearly zero.
  bool is_gradient_noise = false;
  bool is_unexplained = false;  ///< its tensors were gone, so no experiment could tell its kind and origin
  std::string input;            ///< the argument whose gradient it is
  std::string gain_of_repair;
  std::string advice;        ///< see Verdict
  bool is_of_range = false;  ///< it arose in a maximum, or in what was computed from one
  bool is_unsound_quantizer = false;
  bool is_measured = false;  ///< the program has taken the size of its residual; see rules/residuals.h
  bool is_used = false;      ///< backward has read it, or more than its residual has reached something
  std::string excuse;        ///< why it is a note, whatever it reaches

  std::shared_ptr<const CallSnapshot> snapshot;  ///< of `origin`, if the fault lies in that call alone

  std::shared_ptr<NanOrigin> non_finite;  ///< of the NaNs or infinities that it has made
  Explain explain;                        ///< if `amplified_at` is an opaque call
  std::set<std::string> reached;
  double effect = 0;  ///< the largest error that it left in what it reached
  double limit = 0;
};

/// What one quantiser did to its tensor.
struct Quantizer {
  KernelRef kernel;
  double explained = 0;  ///< the norm of the error that its format explains, relative to that of the values
  double error = 0;      ///< its own, on the program's inputs
  double flushed = 0;    ///< the share of the values that became 0
  bool is_unsound = false;
  bool is_biased = false;  ///< it is unsound only in that it truncates, so its errors add up
  std::string evidence;
  std::string advice;
  std::shared_ptr<Cause> cause;  ///< if it is unsound
};

/// A line that keeps coming back on the error's path.
struct Loop {
  KernelRef mark;
  int iterations = 0;
  int since_mark = 0;
  int patience =
      2;  ///< calls to wait for the mark before trying another; it doubles, as in Brent's cycle search
  double first_error = 0;
  KernelRef absorbed_at;
};

struct ErrorState {
  /// A step that defers cannot drop a twin by what it measures, and marks it instead.
  enum class Status : std::uint8_t {
    kTracked,
    kSame,  ///< the twin holds the program's own integers
    kLost,  ///< the twin is no guide any more
  };
  Status status = Status::kTracked;
  Skip lost_by = Skip::kOutsideDomain;
  double error = 0;  ///< relative to the twin, over the finite values; for integers, the share that differs
  double absolute = 0;    ///< the norm of the difference
  double norm = 0;        ///< of the twin
  double rest_error = 0;  ///< relative; see Note [Huge values]
  std::int64_t count = 0;
  /// The largest error on the way here that plain rounding explains.
  double ordinary = 0;
  const Precision* precision = nullptr;  ///< the coarsest on the way here
  const Precision* wide = nullptr;       ///< and the coarsest that its twin was computed in
  bool has_nan = false;
  bool has_infinity = false;
  StorageState non_finite;  ///< where those began
  /// It is nearly zero, so its relative error means nothing; on the scale of its operands the error is
  /// ordinary.
  bool is_noise = false;
  bool is_residual = false;  ///< it is the difference in which its cause arose, or only a size of that

  std::shared_ptr<Cause> cause;
  KernelRef origin;             ///< the rounding that most of the error comes from
  bool origin_cancels = false;  ///< it is no rounding but a sum that magnified earlier ones
  KernelRef flushed_at;         ///< where its wrongly zero values underflowed
  KernelRef decision;           ///< for integers: where they came to differ
  double flipped = 0;           ///< and the share of them that did there
  std::shared_ptr<const Quantizer> origin_quantizer;  ///< if `origin` is one
  std::shared_ptr<const Quantizer> quantizer;         ///< the worst since the last product
  /// Of a tensor that may yet turn out to be quantised: the state before it was rounded or clamped.
  std::shared_ptr<const ErrorState> unrounded;
  Loop loop;
  std::shared_ptr<const handlers::Update> update;
  KernelRef moved_at;  ///< the call of the update that added the most error
  double moved_error = 0;

  /// What the result adds to its operator's totals.
  [[nodiscard]] double reported_error() const {
    if (cause && !is_finite()) return std::numeric_limits<double>::infinity();
    return is_noise ? 0 : error;
  }

  [[nodiscard]] bool may_be_deliberate() const {
    return non_finite.origin && non_finite.origin->may_be_deliberate();
  }
  [[nodiscard]] bool is_finite() const { return !has_nan && !has_infinity; }
};

}  // namespace freebench::rules
