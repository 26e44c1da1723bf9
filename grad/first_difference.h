// Finds the call at which a run leaves another.
//
// Note [Differences that matter]
// A run computes many values that the other does not: those of padding, and the steps of another formula. One
// reverse sweep, started from the difference of the results, passes them by. Padding has no adjoint, and the
// sweep ends at each value that both runs have, so a formula that arrives at the same values is never
// entered. A value from which such values follow is right too, wherever else it is used; an earlier sweep
// finds those.
#pragma once

#include <map>

#include "compare/value_table.h"
#include "grad/tape.h"

namespace freebench::grad {

/// By a kernel's position and its result.
using Masks = std::map<std::pair<std::size_t, std::size_t>, at::Tensor>;

struct Seed {
  perturb::TwinRef twin;
  at::Tensor tensor;  ///< the program's
  at::Tensor adjoint;
};

struct Difference {
  std::size_t position = 0;  ///< of the kernel
  double share = 0;  ///< of its result's values that differ and matter, among those that could be told
  std::vector<std::int64_t> shape;
};

/// Says which values of one of a kernel's results the other run has.
using LookUp = c10::function_ref<compare::ValueTable::Found(std::size_t position, std::size_t result,
                                                            const at::Tensor& wide)>;

/// The earliest kernel that computes values which matter and are absent; one that only passes them on counts
/// if `counts_copies`. It uses the tape up. Call it within Shadow::exclusively, without Python's lock.
std::optional<Difference> first_difference(Tape tape, std::span<const Seed> seeds, LookUp look_up,
                                           bool counts_copies, const Masks& excused = {});

/// The values on which present ones depend. Call it like the function above.
Masks values_shown_right(Tape tape, LookUp look_up);

/// The same in every call, and without any pattern that a computation might cancel.
at::Tensor arbitrary_like(const at::Tensor& tensor);

}  // namespace freebench::grad
