// Why a call was not checked.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace freebench {

enum class Skip : std::uint8_t {
  kView,
  kFactory,
  kRandom,
  kCollective,
  kBookkeeping,
  kTransfer,
  kNotFloating,
  kNothingToPerturb,
  kFiltered,
  kOtherStage,
  kWithinVjp,
  kNoDerivative,
  kNoBackward,
  kRaised,
  kSideEffects,
  kOtherDraws,
  kOtherShape,
  kNoKernel,
  kOutsideDomain,
  kNotSmooth,
  kMemoryLimit,
  kComplex,
  kFloat8,
  kSubclass,
  kLayout,
  kNoData,
  kCaptured,
  kBudget,
  kWithinRecorded,
  kRecordFull,
  kOtherThread,
  kInterrupted,
  kMayCommunicate,
  kAsynchronous,
  kHiddenWrite,
  kNotFollowed,
  kFinite,
  kTransformed,
  kLargeForSlope,
};

/// Thrown where a check finds that it cannot be made. It counts as a skip, not as a failure.
struct Skipped {
  Skip reason;
};

/// The keys of Coverage::skipped, in the order of Skip.
inline constexpr auto kSkipNames = std::to_array<std::string_view>({
    "view",
    "factory",
    "random",
    "collective",
    "bookkeeping",
    "transfer",
    "not floating",
    "nothing to perturb",
    "filtered",
    "other stage",
    "within a vjp",
    "no derivative",
    "no gradient in its step",
    "raised",
    "side effects",
    "other random draws",
    "other shape",
    "no kernel",
    "outside its domain",
    "no slope to measure",
    "memory limit",
    "complex",
    "float8",
    "tensor subclass",
    "sparse or nested",
    "no data",
    "graph capture",
    "budget",
    "within a recorded call",
    "record is full",
    "another thread",
    "interrupted",
    "may communicate",
    "asynchronous copy",
    "after a hidden write",
    "backward of unchecked code",
    "finite",
    "traced or transformed",
    "too large for a finite difference",
});
static_assert(kSkipNames.size() == static_cast<std::size_t>(Skip::kLargeForSlope) + 1);

/// Keys of Coverage::unseen that the engine both writes and reads.
namespace unseen {
inline constexpr const char* kOutsideModel = "tensors that were filled unseen outside a module";
inline constexpr const char* kUpdates = "updates by kernels that bypass the dispatcher";
inline constexpr const char* kBlame = "steps whose blame did not fit twin_memory";
}  // namespace unseen

}  // namespace freebench
