// Adds the sums of one chunk to those of the chunks before it. See Note [One source, several instruction
// sets].
#pragma once

#include "compare/kernels.h"

namespace freebench::compare {

[[gnu::always_inline]] inline void merge(PairSums& into, const PairSums& chunk) {
  into.error2 += chunk.error2;
  into.reference2 += chunk.reference2;
  into.along += chunk.along;
  into.subnormal += chunk.subnormal;
  into.flushed += chunk.flushed;
  into.total_scaled += chunk.total_scaled;
  into.largest = larger(into.largest, chunk.largest);
  into.excess = larger(into.excess, chunk.excess);
  into.worst_scaled = larger(into.worst_scaled, chunk.worst_scaled);
  into.least_product = -larger(-into.least_product, -chunk.least_product);
  into.non_finite.nan += chunk.non_finite.nan;
  into.non_finite.infinite += chunk.non_finite.infinite;
  into.non_finite.reference_only += chunk.non_finite.reference_only;
  into.non_finite.shared_nan += chunk.non_finite.shared_nan;
  into.non_finite.shared_infinite += chunk.non_finite.shared_infinite;
  if (chunk.block_error2 > into.block_error2) {
    into.block_error2 = chunk.block_error2;
    into.block_reference2 = chunk.block_reference2;
  }
}

[[gnu::always_inline]] inline void merge(Extremes& into, const Extremes& chunk) {
  into.above = larger(into.above, chunk.above);
  into.below = larger(into.below, chunk.below);
  into.has_nan = into.has_nan || chunk.has_nan;
}

[[gnu::always_inline]] inline void merge(Moments& into, const Moments& chunk) {
  into.max = larger(into.max, chunk.max);
  into.min = -larger(-into.min, -chunk.min);
  into.sum += chunk.sum;
  into.squares += chunk.squares;
  into.nans += chunk.nans;
  into.above += chunk.above;
  into.below += chunk.below;
}

}  // namespace freebench::compare
