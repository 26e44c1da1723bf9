// The experiments on one tape. Each makes as few replays as will do, and gives nothing if it cannot be made.
#pragma once

#include "grad/experiments.h"
#include "handlers/context.h"
#include "handlers/judge/sink.h"
#include "rules/blame.h"

namespace freebench::handlers {

/// Use it within Shadow::exclusively.
class Inquiry {
 public:
  /// `tape` may be null.
  Inquiry(Context& context, const grad::Tape* tape);

  /// Sets the floor of each that the tape holds.
  void measure_floors(std::span<Sink* const> sinks);
  /// Whether part of its error is older than the tape, so that the floor holds that too.
  bool inherits_error(const Sink& sink);

  /// The share of its error that is gone if the wide run takes the program's side of each kink and choice.
  /// 0 if there are none.
  double share_of_branches(const Sink& sink);
  /// For a fault with that share: whether a few roundings of the inputs flip as much.
  bool comes_from_ties(const Sink& sink, double of_branches);

  struct Blamed : rules::Blame {
    rules::OwnErrors own_errors;
    bool is_confirmed = false;
  };
  Blamed blame(const Sink& sink);
  /// The same for the part of its error that lies along its parts' `bias`.
  Blamed blame_bias(const Sink& sink);

  /// The relative error that is left if these kernels compute in `dtype`.
  std::optional<double> repaired(const Sink& sink, c10::function_ref<bool(const rules::Kernel&)> is_repaired,
                                 at::ScalarType dtype);
  std::optional<std::vector<Replayed>> with_wide_constants(std::span<Sink* const> sinks,
                                                           const rules::Sites& sites);
  std::optional<intercept::Replay> call_of(const rules::Kernel& kernel);

 private:
  using Experiment = c10::function_ref<void(const grad::Playback&, grad::Playback::Deliver)>;

  [[nodiscard]] grad::Playback playback_of(std::span<const Sink* const> sinks) const;
  std::optional<std::vector<Replayed>> replay(std::span<const Sink* const> sinks, Experiment experiment);
  std::optional<Replayed> replay(const Sink& sink, Experiment experiment);
  [[nodiscard]] std::vector<rules::SiteShare> suspects_of(const Sink& sink) const;
  rules::Blame search(const Sink& sink, c10::function_ref<double(const Replayed&)> share_of, Blamed& blamed);
  /// How far each has moved; infinitely, if it has left the domain of some operator.
  std::optional<std::vector<Replayed>> draw(std::span<const Sink* const> sinks, double roundings, int seed);

  Context& context_;
  const grad::Tape* tape_;
  std::optional<grad::Storages> parameters_;
  std::int64_t kernels_left_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace freebench::handlers
