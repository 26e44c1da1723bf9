// Splits the error of some tensors among the sites that caused it.
//
// Note [Error shares]
// Let e be a tensor's distance from its twin, and d that of the tensors in question. One reverse sweep over
// the wide run, started from d, gives every tensor an adjoint a: how much of d a change of it would explain.
// A kernel's share is what it adds to <a, e>,
//     (<a_out, e_out> - sum over its inputs of <vjp(a_out), e_in>) / |d|^2.
// That includes its nonlinearity, which a forward kernel and its backward have with opposite signs, so the
// two are added. A kernel without a derivative is given its own error alone, and ends the sweep there; the
// shares then add up to less than 1.
#pragma once

#include "grad/tape.h"
#include "rules/shares.h"

namespace freebench::grad {

/// Largest first. It uses the tape up. Call it within Shadow::exclusively, without Python's lock.
std::vector<rules::SiteShare> error_shares(Tape tape, std::span<const perturb::TwinRef> of);

}  // namespace freebench::grad
