// Follows weights and other state from step to step, to find updates that are rounded away.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "handlers/samples.h"
#include "intercept/locator.h"
#include "intercept/tensors.h"
#include "perturb/shadow/shadow.h"
#include "rules/absorption.h"
#include "rules/pending_findings.h"

namespace freebench::handlers {

/// A tensor from before this step, which is being moved by small steps.
struct Update {
  c10::weak_intrusive_ptr<c10::StorageImpl> source;
  std::size_t elements;
  compare::Lazy<std::vector<double>> before;  ///< a sample of its values
  std::vector<std::int64_t> shape;
  const Place* owner;  ///< where forward used it, if it did
};

/// For a tensor without a twin that is about to be moved.
std::shared_ptr<const Update> begin_update(const at::Tensor& tensor, at::IntArrayRef shape,
                                           const Place* owner, compare::Readout* readout);

/// A twin when its step ends, with samples of it and of its tensor. The latter is empty if that has changed
/// size.
struct Sampled {
  const perturb::Twin* twin;
  compare::Lazy<rules::Sample> real;
  compare::Lazy<rules::Sample> exact;
};

/// Of every twin that may be state. Without a `readout`, a sample is taken only if it is used.
std::vector<Sampled> sample_state(perturb::Twins& twins, compare::Readout* readout);

/// For the NaNs and infinities that an update has made outside its sample.
void report_non_finite_state(std::span<const perturb::Samples::Written> written, perturb::Shadow& shadow,
                             rules::PendingFindings& pending);

class Updates {
 public:
  explicit Updates(intercept::Locator& locator) : locator_(locator) {}

  /// Adds this step's shortfalls to their sites' totals, and puts the sites that keep losing among the
  /// pending findings. Returns the share of the weights' update that was lost, if one was followed.
  std::optional<double> end_step(std::span<const Sampled> state, rules::PendingFindings& pending);

 private:
  struct Total : rules::UpdateTotals {
    std::int64_t last_step = -1;
    rules::Shortfall last;  // in that step
  };

  struct Loss {
    const perturb::Twin* twin;
    Total total;
    double limit;
  };

  /// Nothing if the twin is not that of an updated tensor.
  std::optional<Total> add_to_total(const Sampled& sampled);
  void report(const std::vector<Loss>& losses, rules::PendingFindings& pending);
  static void report_stuck(const perturb::Twin& twin, rules::PendingFindings& pending);

  intercept::Locator& locator_;
  // By owner, line, size and storage. A tensor that is replaced in each step has no lasting storage.
  std::map<std::tuple<const Place*, const Place*, std::size_t, const c10::StorageImpl*>, Total> totals_;
  std::unordered_map<const Place*, const Place*> sites_;  // by line: it stays one site as more weights join
  std::int64_t step_ = 0;
};

}  // namespace freebench::handlers
