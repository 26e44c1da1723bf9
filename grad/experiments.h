// The replays by which a step is judged. Each gives the values that some sinks would have had.
#pragma once

#include <unordered_set>

#include "grad/playback.h"
#include "rules/trail.h"

namespace freebench::grad {

using Storages = std::unordered_set<const c10::StorageImpl*>;

/// The wide run, with each weight and floating input moved by so many roundings of its dtype. A weight that
/// products take in a narrower dtype moves by that one's, as does an input that it is multiplied with, and a
/// quantiser's result by its format's. Besides the trained tensors, `parameters` are weights.
void with_moved_inputs(const Playback& steps, const Storages& parameters, double roundings,
                       std::uint32_t seed, Playback::Deliver deliver);

/// The wide run, with the errors that the kernels at these sites made in the program; which it returns. See
/// Note [Blame by replay].
rules::OwnErrors with_errors_of(const Playback& steps, const rules::Sites& sites, Playback::Deliver deliver);

/// Whether the wide run may have fallen on the other side of some kink, step or choice.
bool has_branches(const Playback& steps);
/// The wide run, on the program's side of them all.
void with_programs_branches(const Playback& steps, Playback::Deliver deliver);

/// The program's run, in which some kernels compute in `dtype` and hand their results on unrounded.
void with_repair(const Playback& steps, c10::function_ref<bool(const rules::Kernel&)> is_repaired,
                 at::ScalarType dtype, Playback::Deliver deliver);

/// The wide run, with a wide program's constants at these sites. See Note [Constants from a dtype].
void with_wide_constants(const Playback& steps, const rules::Sites& sites, Playback::Deliver deliver);

/// Whether some leaf came with a notable error from before the tape, which no replay can explain.
bool inherits_error(const Playback& steps);

/// The call at this position, with the program's operands. Nothing if the tape does not hold it.
std::optional<intercept::Replay> call_at(const Tape& tape, std::size_t position);

}  // namespace freebench::grad
