// Adds the sums of one chunk to those of the chunks before it.
#pragma once

#include <algorithm>

#include "compare/kernels.h"

namespace freebench::compare {

inline void merge(NonFinite& into, const NonFinite& chunk) {
  into.nan += chunk.nan;
  into.infinite += chunk.infinite;
  into.reference_only += chunk.reference_only;
  into.shared_nan += chunk.shared_nan;
  into.shared_infinite += chunk.shared_infinite;
}

inline void merge(RatioSums& into, const RatioSums& chunk) {
  into.excess = std::max(into.excess, chunk.excess);
  into.least_product = std::min(into.least_product, chunk.least_product);
  merge(into.non_finite, chunk.non_finite);
}

inline void merge(ScaledErrorSums& into, const ScaledErrorSums& chunk) {
  into.worst = std::max(into.worst, chunk.worst);
  into.total += chunk.total;
  merge(into.non_finite, chunk.non_finite);
}

inline void merge(DistanceSums& into, const DistanceSums& chunk) {
  into.error2 += chunk.error2;
  into.reference2 += chunk.reference2;
  into.along += chunk.along;
  into.largest = std::max(into.largest, chunk.largest);
  into.subnormal += chunk.subnormal;
  into.flushed += chunk.flushed;
  if (chunk.block_error2 > into.block_error2) {
    into.block_error2 = chunk.block_error2;
    into.block_reference2 = chunk.block_reference2;
  }
  merge(into.non_finite, chunk.non_finite);
}

}  // namespace freebench::compare
