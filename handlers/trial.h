// One call that ran twice.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>
#include <freebench/layer.h>

#include <functional>

#include "compare/tolerance.h"
#include "perturb/layers.h"
#include "report/label.h"
#include "report/verdict.h"

namespace freebench::handlers {

struct ResultPair {
  at::Tensor actual;     ///< from the program's own inputs
  at::Tensor reference;  ///< from the second run. Both are gone once the trial was put off
  std::size_t index;     ///< its position among the call's results, or a gradient's among the operands
  std::string input;     ///< for a gradient: the operand's name

  // Filled in by measure().
  compare::Later<compare::Measures> measured;
  const compare::Precision* precision = nullptr;  ///< of `actual`
  at::DimVector shape;
};

struct Trial {
  Label label;
  Expectation expectation;
  const compare::Precision* precision;    ///< the coarsest that the real call used
  c10::SmallVector<ResultPair, 2> pairs;  ///< the floating results
  std::vector<ResultPair> decisions;      ///< the indices that go with them, as from max or topk
  bool is_sum = false;       ///< the operator sums many terms, so a few results may be small by chance
  bool is_listwise = false;  ///< its results have nothing to do with each other
  c10::SmallVector<perturb::Altered, 1> changes;
  std::function<std::shared_ptr<const Recording>(const Label&)> record;  ///< see Verdict
  std::function<Trial()> against_cpu;  ///< makes the same trial under the layer to_cpu

  /// The largest relative change of an input.
  [[nodiscard]] double perturbation() const {
    double largest = 0;
    for (const perturb::Altered& each : changes)
      largest = std::max(largest, compare::finite_error(each.change->distance));
    return largest;
  }
};

}  // namespace freebench::handlers
