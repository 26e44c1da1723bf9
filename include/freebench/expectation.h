#pragma once

#include <cstdint>

namespace freebench {

/// How the second result relates to the first when the operator is sound.
enum class Expectation : std::uint8_t {
  kIdentical,  ///< any difference is a fault
  kNearby,     ///< the inputs moved a little, and so may the result
  kWider,      ///< it is more precise, so handler "fix" may substitute it
  kReference,  ///< the same, and computed by another kernel
};

}  // namespace freebench
