// Finds increments that are rounded away. Such an error never jumps, so it is measured against the increment.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "compare/tolerance.h"
#include "intercept/tensors.h"
#include "shadow/tape.h"
#include "shadow/twins.h"

namespace freebench::shadow {

using Sample = std::vector<double>;

/// Up to 1,024 values, in evenly spread runs; the same positions for any tensor of this shape.
compare::Later<Sample> sample_of(const at::Tensor& tensor, compare::Readout* readout = nullptr);

/// With d = after - before: what the program's step lacks of the twin's, along the twin's. Rounding to
/// nearest leaves no such bias unless it drops whole increments.
struct Shortfall {
  double lost = 0;    ///< <d_twin - d_real, d_twin>
  double wanted = 0;  ///< <d_twin, d_twin>

  Shortfall() = default;
  Shortfall(const Sample& real_before, const Sample& real_after, const Sample& twin_before,
            const Sample& twin_after);

  [[nodiscard]] double share() const { return wanted > 0 ? lost / wanted : 0; }
};

using compare::kAbsorbedShare;

/// A twin when its step ends, with samples of it and of its tensor. The latter is empty if that has changed
/// size.
struct Sampled {
  const Twin* twin;
  compare::Later<Sample> real;
  compare::Later<Sample> exact;
};

/// Of every twin that may be state. Without a `readout`, a sample is taken only if it is used.
std::vector<Sampled> sample_state(Twins& twins, compare::Readout* readout);

/// Follows weights and other state from step to step.
class Updates {
 public:
  using Relocate = std::function<const Place*(const Place& line, const std::string& module)>;
  explicit Updates(Relocate relocate) : relocate_(std::move(relocate)) {}

  /// Notes which module uses a weight: its update is made elsewhere, by the optimizer.
  void used(const at::Tensor& weight, const Place* place) {
    owners_.try_emplace(weight.storage().unsafeGetStorageImpl(), place);
  }

  [[nodiscard]] bool has_owner(const at::Tensor& weight) const {
    return owners_.contains(intercept::storage_of(weight));
  }

  /// For a tensor without a twin that is about to be moved.
  std::shared_ptr<const Update> begin(const at::Tensor& tensor, compare::Readout* readout) const;

  /// Adds this step's shortfalls to their sites' totals, and puts the sites that keep losing on the tape.
  void end_step(std::span<const Sampled> state, Tape& tape);

 private:
  struct Total {
    Shortfall shortfall;
    double drift = 0;  // the losses so far, relative to the tensor
    std::int64_t steps = 0;
    std::int64_t last_step = -1;
  };

  struct Loss {
    const Twin* twin;
    Total total;
    double limit;
  };

  /// Nothing if the twin is not that of an updated tensor.
  std::optional<Total> add_to_total(const Sampled& sampled);
  void report(const std::vector<Loss>& losses, Tape& tape);

  Relocate relocate_;
  std::unordered_map<const c10::StorageImpl*, const Place*> owners_;
  // By owner, line, size and storage. A tensor that is replaced in each step has no lasting storage.
  std::map<std::tuple<const Place*, const Place*, std::size_t, const c10::StorageImpl*>, Total> totals_;
  std::unordered_map<const Place*, const Place*> sites_;  // by line: it stays one site as more weights join
  std::int64_t step_ = 0;
};

}  // namespace freebench::shadow
