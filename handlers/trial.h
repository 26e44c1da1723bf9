// One call that ran twice.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>
#include <freebench/layer.h>

#include <functional>

#include "compare/precision.h"
#include "report/label.h"
#include "report/verdict.h"

namespace freebench::handlers {

struct ResultPair {
  at::Tensor actual;     ///< from the program's own inputs
  at::Tensor reference;  ///< from the second run
  std::size_t index;     ///< its position among the call's results, or a gradient's among the operands
  std::string input;     ///< for a gradient: the operand's name
};

struct Trial {
  Label label;
  Expectation expectation;
  const compare::Precision* precision;    ///< the coarsest that the real call used
  c10::SmallVector<ResultPair, 2> pairs;  ///< the floating results
  std::vector<ResultPair> decisions;      ///< the indices that go with them, as from max or topk
  bool is_sum = false;       ///< the operator sums many terms, so a few results may be small by chance
  bool is_listwise = false;  ///< its results have nothing to do with each other
  double perturbation = 0;   ///< the largest relative change of an input
  std::function<std::shared_ptr<const Recording>(const Label&)> record;  ///< see Verdict
  std::function<Trial()> against_cpu;  ///< makes the same trial under the layer to_cpu
};

}  // namespace freebench::handlers
