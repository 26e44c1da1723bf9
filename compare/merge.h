// Adds the sums of one chunk to those of the chunks before it.
#pragma once

#include <algorithm>

#include "compare/kernels.h"

namespace freebench::compare {

inline void merge(PairSums& into, const PairSums& chunk) {
  for (const auto total : {&PairSums::error2, &PairSums::reference2, &PairSums::along, &PairSums::subnormal,
                           &PairSums::flushed, &PairSums::total_scaled})
    into.*total += chunk.*total;
  for (const auto most : {&PairSums::largest, &PairSums::excess, &PairSums::worst_scaled})
    into.*most = std::max(into.*most, chunk.*most);
  for (const auto count : {&NonFinite::nan, &NonFinite::infinite, &NonFinite::reference_only,
                           &NonFinite::shared_nan, &NonFinite::shared_infinite})
    into.non_finite.*count += chunk.non_finite.*count;
  into.least_product = std::min(into.least_product, chunk.least_product);
  if (chunk.block_error2 > into.block_error2) {
    into.block_error2 = chunk.block_error2;
    into.block_reference2 = chunk.block_reference2;
  }
}

inline void merge(Moments& into, const Moments& chunk) {
  into.max = std::max(into.max, chunk.max);
  into.min = std::min(into.min, chunk.min);
  into.sum += chunk.sum;
  into.squares += chunk.squares;
  into.nans += chunk.nans;
  into.above += chunk.above;
  into.below += chunk.below;
}

}  // namespace freebench::compare
