// The words for the origin of a NaN or an infinity.
#include <cmath>
#include <filesystem>
#include <functional>
#include <numeric>

#include "common/text.h"
#include "rules/kinds.h"
#include "rules/nan_origins.h"

namespace freebench::rules {
namespace {

std::string what_it_holds(const NanOrigin& origin) {
  if (origin.held == Finiteness::kNan) return "NaN";
  return origin.held == Finiteness::kInfinity ? "an infinity" : "-inf";
}

std::string made_here(const NanOrigin& origin) {
  std::string text = "The result holds " + what_it_holds(origin);
  if (origin.counts) {
    const bool is_nan = origin.held == Finiteness::kNan;
    text = std::to_string(is_nan ? origin.counts->nan : origin.counts->infinite) + " of " +
           std::to_string(std::accumulate(origin.shape.begin(), origin.shape.end(), std::int64_t{1},
                                          std::multiplies())) +
           " values are " + (is_nan ? "NaN" : "infinite");
  }
  if (origin.source == NanSource::kConstant)
    return text + ": the call was given a number that is not finite.";
  if (origin.op->is(Family::kCompiledResult))
    return text + " in the compiled code, and none in the same graph run eagerly.";
  if (origin.mask) {
    return text + "; the inputs were finite but for the -inf of a mask, from " +
           std::filesystem::path(origin.mask->place->file).filename().string() + ':' +
           std::to_string(origin.mask->place->line) + '.';
  }
  return text + "; the inputs were finite" +
         (origin.largest_input > 0 ? ", and at most " + brief(origin.largest_input) : "") + '.';
}

/// The evidence, and the advice unless that is the table's.
std::pair<std::string, std::string> words_for(const NanOrigin& origin) {
  const std::string what = what_it_holds(origin);
  switch (origin.source) {
    case NanSource::kComputed:
      return {made_here(origin), ""};
    case NanSource::kConstant:
      return {made_here(origin),
              "Find where that number comes from; for a mask, leave a position open in every row."};
    case NanSource::kBatch:
      return {"An input of this call held " + what + " that no operator made: it came in with the batch.",
              "Mend or drop that sample where the data is loaded."};
    case NanSource::kWeight:
      return {"A weight that this call reads held " + what + " that no operator made.",
              "Check the checkpoint, and code that writes weights without PyTorch's operators."};
    case NanSource::kUninitialised:
      return {"The tensor that this line allocates held " + what +
                  " when it was read, and no operator had written that.",
              "If a kernel that bypasses PyTorch's dispatcher fills it, look there. If not, fill all of it, "
              "or make it with zeros()."};
    case NanSource::kSaved:
      return {"A value that this line kept for backward held " + what + ", although its result was finite.",
              ""};
    case NanSource::kOtherRank:
      return {"What this rank received from the others held " + what + '.', ""};
    case NanSource::kUnscanned:
      break;
  }
  return {"The run already held " + what + " by step " + std::to_string(origin.label.step) +
              ". It began in calls that were not scanned, so its line is not known.",
          "Run with catch_nan, which scans every step."};
}

}  // namespace

Verdict describe(const NanOrigin& origin) {
  const bool is_computed = origin.source == NanSource::kComputed;
  const bool overflows =
      is_computed && origin.held != Finiteness::kNan && !origin.mask && !origin.op->is(Family::kPoles);
  Verdict verdict{.kind = classify({.exceeds_range = overflows,
                                    .is_non_finite = true,
                                    .is_compiled = is_computed && origin.op->is(Family::kCompiledResult)}),
                  .error = HUGE_VAL,
                  .dtype = origin.precision->name,
                  .shape = origin.shape};
  verdict.is_shared = verdict.kind == Kind::kNan;
  std::tie(verdict.evidence, verdict.advice) = words_for(origin);
  if (origin.reached.contains(Reach::kModelInput) && origin.source <= NanSource::kConstant)
    verdict.evidence += " It came into the model with the batch.";
  const auto add_step = [&](const char* role, const Label& label) {
    verdict.path.push_back({role, label.api(), label.place->module, label.place->file, label.place->line});
  };
  if (origin.source != NanSource::kUnscanned) add_step("origin", origin.label);
  if (origin.became_nan && !verdict.path.empty()) add_step("became NaN", *origin.became_nan);
  for (const Reach each : origin.reached) {
    if (each != Reach::kModelInput) verdict.reached.emplace_back(name_of(each));
  }
  if (origin.snapshot) verdict.record = [held = origin.snapshot](const Label& /*label*/) { return held; };
  return verdict;
}

}  // namespace freebench::rules
