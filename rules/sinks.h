// Note [Judged at the sinks]
// The relative error of an intermediate value means nothing near zero. So only what a step produces is
// judged: its gradients, its state, and what the program reads or keeps. Each is held against its floor,
// which is how far one rounding of the weights and inputs moves it in the wide run. No program in that dtype
// can promise less.
#pragma once

#include "rules/trail.h"

namespace freebench::rules {

/// How wrong one sink is.
struct SinkError {
  Reach reach = Reach::kNothing;
  std::string parameter;   ///< for the gradient of one, which is judged beside the whole
  bool is_part = false;    ///< it is one gradient among others
  bool is_logged = false;  ///< the step has a backward pass, and this plays no part in training
  double error = 0;        ///< relative, as it is stated
  /// Of the values in which the error shows: all, or those beside a mask, or one block.
  double distance = 0;
  double norm = 0;
  std::int64_t count = 0;
  const Precision* precision = nullptr;  ///< the coarsest on its way
  const Precision* wide = nullptr;       ///< and that of its twin
  double explained = 0;                  ///< see ErrorState
  std::vector<Source> ends;
  std::shared_ptr<const Residual> residual;
  /// For what only steers the program, or is on its way: as a solver converges, all that it computes from its
  /// residual is rounding. See Trail::share_from_residuals.
  double from_residuals = 0;
  std::optional<double> chosen_tolerance;  ///< the user's

  // What experiments have shown.
  std::optional<double> floor;  ///< a distance, like `distance`
  int draws = 0;
  bool is_floor_borrowed = false;  ///< from an earlier step, as this one cannot be replayed
  bool is_zero = false;            ///< in a replay, although a twin that was kept as a residue is not
  bool comes_from_ties = false;
  bool is_spread = false;  ///< over many lines

  /// The floor is the root mean square of the draws.
  void add_draw(double moved);
  [[nodiscard]] double tolerance() const;
  /// Nothing unless it is known.
  [[nodiscard]] std::optional<double> relative_floor() const;
  /// The largest distance that `floor` excuses.
  [[nodiscard]] double ordinary(double of_floor) const;
};

struct Judgement {
  bool is_fault = false;
  bool is_minor = false;         ///< its severity is low, whatever its size
  const char* excuse = nullptr;  ///< for an error beyond the tolerance that is no fault
};

/// The one place where a finite error becomes a fault. Without a floor, the excuse may be kNoReplay.
Judgement judge(const SinkError& sink);

/// Whether chance may have made the floor so small that another should be made.
bool needs_another_draw(const SinkError& sink);

}  // namespace freebench::rules
