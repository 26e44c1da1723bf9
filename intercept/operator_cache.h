// Operators that are not the dispatcher's.
#pragma once

#include "common/operator.h"
#include "intercept/opaque.h"

namespace freebench::intercept {

/// It has only its name and its id.
Operator named_operator(const std::string& name);

/// The result lasts for the life of the process.
const Operator& opaque_operator(const std::string& name, OpaqueCall::Sort sort,
                                std::optional<Skip> skip = {});

/// For the arguments of a call of one.
OpaqueCode& code_of(std::span<const c10::IValue> arguments);

}  // namespace freebench::intercept
