// Gives a failed comparison its kind and its words.
#pragma once

#include <optional>
#include <string>

#include "compare/measures.h"
#include "handlers/trial.h"
#include "report/verdict.h"

namespace freebench::handlers {

/// Such as "3 of 512 values are infinite"; empty if the two sides have no NaN or infinity apart.
std::string describe_mismatches(const compare::NonFinite& counts, std::int64_t size);

/// `measured` says in numbers how far the finite values differ.
Verdict explain(const Trial& trial, const ResultPair& pair, const compare::NonFinite& counts, double error,
                double limit, const std::string& measured);

}  // namespace freebench::handlers
