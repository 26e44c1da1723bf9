// One call on its way from the layer to the handler.
#pragma once

#include <c10/util/SmallVector.h>

#include "common/label.h"
#include "common/precision.h"
#include "compare/deferred_queue.h"
#include "intercept/replay.h"
#include "perturb/layers.h"

namespace freebench::perturb {

struct Twin;

struct ResultPair {
  enum class Sort : std::uint8_t {
    kValues,
    kStatistic,  ///< it only accompanies the first result
    kChoices,    ///< indices or a mask
    kPivots,
  };
  at::Tensor actual;      ///< from the program's own inputs
  at::Tensor reference;   ///< from the second run
  std::size_t index = 0;  ///< its position among the call's results, or a gradient's among the operands
  Sort sort = Sort::kValues;
  std::string input;  ///< for a gradient: the operand's name

  // Filled in when it is measured.
  compare::Lazy<Measures> measured;
  const Precision* own = nullptr;  ///< of `actual`, like the next two
  at::DimVector shape;
  bool covers_storage = true;
  const Precision* wide = nullptr;  ///< of `reference`

  // With the shadow.
  std::optional<std::size_t> written;  ///< the operand that it is
  std::shared_ptr<Twin> twin;          ///< where `reference` is kept; a handler that resets it has it dropped
  at::Tensor flips;                    ///< how many of its integers differ

  /// For a judgement that is put off, and must keep no memory alive.
  void drop_tensors() {
    actual = reference = flips = at::Tensor();
    twin.reset();
  }
};

struct CheckedCall {
  Label label;
  const Operator* op = nullptr;
  const Operator* named = nullptr;  ///< the operator that `label` names, of which the call may be a kernel
  intercept::Replay* replay = nullptr;
  bool is_internal = false;   ///< it is a kernel within a composite
  bool only_weights = false;  ///< the filters leave it out, but for the weights that it updates

  std::vector<at::Tensor> results;         ///< of the real call, as Replay::finish orders them
  std::span<const at::Tensor> cotangents;  ///< for a vjp: one per result
  const Precision* precision = nullptr;    ///< the coarsest that the real call used
  bool is_autocast = false;
  bool adds_in_any_order = false;
  /// Makes the pairs under a one-operator layer. Throws Skipped.
  void (*rerun)(CheckedCall&, const RegisteredLayer&, compare::DeferredQueue&) = nullptr;

  Expectation expectation = Expectation::kWider;
  c10::SmallVector<ResultPair, 2> pairs;  ///< the floating results, which are measured
  std::vector<ResultPair> others;         ///< the indices and statistics that go with them
  c10::SmallVector<Altered, 1> changes;   ///< of the inputs that moved a little
  bool may_substitute = false;            ///< the program goes on with each `actual`
  bool was_substituted = false;
};

}  // namespace freebench::perturb
