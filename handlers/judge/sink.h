// One thing that a step has produced, with what a replay needs to compute it again.
#pragma once

#include "grad/playback.h"
#include "rules/absorption.h"
#include "rules/sinks.h"

namespace freebench::handlers {

struct Sink : rules::SinkError {
  struct Part {
    grad::Moment moment;
    at::Tensor real;  ///< flat, like the others
    perturb::Held wide;
    at::Tensor focus;                     ///< true where the error shows; undefined for everywhere
    const rules::Sample* bias = nullptr;  ///< see HarmForecast::direction_of
  };
  /// The same in the next step.
  using Key = std::tuple<rules::Reach, std::string, const Place*, const Operator*>;

  std::vector<Part> parts;  ///< none if the tape does not hold it
  bool is_judged = true;    ///< and not only stated, as an output that the program drops
  bool has_dtypes_constant = false;
  std::shared_ptr<rules::Cause>
      non_finite;  ///< if that has reached it, so that only its repair is left to try

  [[nodiscard]] Key key() const;
};

/// From its numbers alone. The state must have a trail.
Sink sink_of(const rules::ErrorState& state, rules::Reach reach);
/// Several gradients as one vector.
Sink whole_of(std::span<const Sink> gradients);

/// Adds the twin's tensors, if the tape knows them. With `copies`, they may change afterwards. All but a
/// gradient go to the host.
void attach(Sink& sink, perturb::Twin& twin, const grad::Tape& tape, bool copies);
/// Measures it again, and narrows it to the values beside a mask, or to one block, if only those are beyond
/// `limit`.
void focus(Sink& sink, double limit);

/// How one replay's values lie to a sink's. The first three are norms.
struct Replayed {
  double from_wide = 0;
  double from_real = 0;
  double norm = 0;
  double along_bias = 0;        ///< of its error, in some unit
  std::int64_t not_finite = 0;  ///< values that are so only in the replay

  void add(const Sink::Part& part, const at::Tensor& values);
  /// See Note [Blame by replay]. `distance` is that of the real values from the wide ones.
  [[nodiscard]] double share_of(double distance) const;
};

}  // namespace freebench::handlers
