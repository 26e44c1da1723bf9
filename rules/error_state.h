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
  std::size_t position = SIZE_MAX;  ///< on the step's tape, if it is there
};
using KernelRef = std::shared_ptr<const Kernel>;

/// A fault, until its step ends. A tensor that is not finite points to the one that made it so.
struct Cause {
  Kind kind = Kind::kRounding;
  KernelRef origin;
  KernelRef decision;      ///< where it flipped a choice, if it did
  KernelRef amplified_at;  ///< where it grew most
  double error = 0;        ///< there
  double gain = 0;         ///< the factor by which it grew there
  std::vector<std::int64_t> shape;
  std::string evidence;

  bool is_own = false;          ///< the kernel shows it on its real inputs, with no error coming in
  bool is_shared = false;       ///< a wider run has it too
  bool is_unexplained = false;  ///< no experiment could confirm its kind and origin
  std::string input;            ///< the argument whose gradient it is
  std::string gain_of_repair;
  std::string advice;        ///< see Verdict
  bool is_of_range = false;  ///< it arose in a maximum, or in what was computed from one
  bool is_minor = false;     ///< see Verdict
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
};

/// A difference of nearly equal values. A program that compares two results makes one on purpose.
struct Residual {
  bool is_measured = false;    ///< the program has taken its size
  bool is_trained_on = false;  ///< as an L1 loss is

  [[nodiscard]] bool is_only_measured() const { return is_measured && !is_trained_on; }
};

struct Link;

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
  double explained = 0;  ///< the relative error that the formats of the quantisers on the way here explain
  const Precision* precision = nullptr;  ///< the coarsest on the way here
  const Precision* wide = nullptr;       ///< and the coarsest that its twin was computed in
  bool has_nan = false;
  bool has_infinity = false;
  StorageState non_finite;       ///< where those began
  std::shared_ptr<Cause> cause;  ///< of those

  std::shared_ptr<const Link> trail;   ///< see Note [The trail]; null if it has no error
  KernelRef flushed_at;                ///< where its wrongly zero values underflowed
  KernelRef decision;                  ///< for integers: where they came to differ
  double flipped = 0;                  ///< and the share of them that did there
  std::shared_ptr<Residual> residual;  ///< if it is one, or was only scaled, clamped or reduced since
  bool is_magnitude = false;           ///< and the signs of that have been taken away
  bool has_dtypes_constant = false;    ///< see Note [Constants from a dtype]
  /// Of a tensor that may yet turn out to be quantised: the state before it was rounded or clamped.
  std::shared_ptr<const ErrorState> unrounded;
  std::shared_ptr<const handlers::Update> update;
  KernelRef moved_at;  ///< the call of the update that added the most error
  double moved_error = 0;
  KernelRef stuck_at;  ///< one whose rate is too small ever to show in its dtype
  double stuck_rate = 0;

  [[nodiscard]] bool is_wrongly_infinite() const { return cause && !is_finite(); }
  [[nodiscard]] bool may_be_deliberate() const {
    return non_finite.origin && non_finite.origin->may_be_deliberate();
  }
  [[nodiscard]] bool is_finite() const { return !has_nan && !has_infinity; }
};

}  // namespace freebench::rules
