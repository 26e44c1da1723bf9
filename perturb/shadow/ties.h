// Where a kernel is free to choose, its twin must choose as the program did.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "intercept/replay.h"

namespace freebench::perturb {

/// The twin's results, for a kernel that returns its random mask: an accelerator would draw another one for
/// another dtype. Nothing for any other kernel.
std::optional<std::vector<at::Tensor>> with_programs_mask(const intercept::Replay& replay,
                                                          std::span<const at::Tensor> wide,
                                                          std::span<const at::Tensor> results);

/// Singular vectors and eigenvectors have no sign of their own. Gives the twin's those of the program's.
void align_signs(const Operator& op, std::span<const at::Tensor> results, std::span<const at::Tensor> twins);

/// Of the largest values, those that the twin has picked too stay in the program's order. Where the program
/// has had to pick among masked ones, as a beam search does, any will do, so the twin takes the same.
void align_order(const intercept::Replay& replay, std::span<const at::Tensor> wide,
                 std::span<const at::Tensor> results, std::span<at::Tensor> twins);

/// Whether one of the three needs the program's results.
bool follows_program(const Operator& op);

}  // namespace freebench::perturb
