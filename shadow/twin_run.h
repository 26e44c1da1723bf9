// One kernel call and its second run on the twins.
#pragma once

#include <optional>
#include <vector>

#include "intercept/replay.h"
#include "shadow/observation.h"
#include "shadow/shadow.h"

namespace freebench::shadow {

struct Finishing {
  bool is_internal = false;   ///< it is a kernel within a composite
  bool only_weights = false;  ///< of what it writes, only weights with a known owner get twins
};

/// Create it before the real call, in the program's own modes; call the rest within an Aside.
class TwinRun {
 public:
  TwinRun(Shadow& shadow, const intercept::Call& call, const Label& label, const intercept::Operator& outer);

  /// Before the real call: gathers the twins. Returns why there is to be no second run, or throws Skipped.
  std::optional<Skip> prepare();

  /// After it: runs, measures, and stores the results' twins. Throws Skipped.
  Measurement finish(const intercept::Call& call, Finishing how);

  /// Instead of finish(), or after it has thrown.
  void abandon();

 private:
  struct Input {
    TwinRef twin;
    std::optional<Trace> trace;  // nothing if the operand is exact
    std::shared_ptr<const Update> update;
    std::size_t position = 0;  // within its list
  };
  using Traces = c10::SmallVector<const Trace*, 4>;

  [[nodiscard]] bool is_backward() const { return named_.label.stage == Stage::kBackward; }
  [[nodiscard]] std::optional<at::ScalarType> floating_dtype() const;
  void gather(std::size_t index);
  void prepare_probes();
  [[nodiscard]] std::vector<at::Tensor> run_twin(const std::vector<at::Tensor>& results) const;
  [[nodiscard]] std::shared_ptr<const Recording> record() const;
  bool varies(const at::Tensor& result);
  [[nodiscard]] Traces traces_for(std::size_t result) const;
  [[nodiscard]] const Input* moved_input(std::size_t result, std::optional<std::size_t> written) const;
  std::optional<Trace> follow_floating(Observation seen, std::optional<std::size_t> written);
  [[nodiscard]] std::optional<Trace> follow_integers(const at::Tensor& real, const at::Tensor& twin,
                                                     std::size_t result) const;
  void name_kernel_for(const at::Tensor& result);
  /// Nothing if the result is to have no twin.
  std::optional<Trace> trace_of(const at::Tensor& real, const at::Tensor& twin, std::size_t result,
                                std::optional<std::size_t> written);
  void store(const at::Tensor& real, const at::Tensor& values, Trace trace,
             std::optional<std::size_t> written, bool is_internal);

  Shadow& shadow_;
  intercept::Replay replay_;
  Kernel named_;
  KernelRef kernel_;  // `named_` with the precision of the result in hand
  at::ScalarType dtype_ = at::kDouble;
  std::vector<Input> inputs_;  // one per operand, like the three below
  std::vector<at::Tensor> wide_;
  std::vector<at::Tensor> repeat_;  // for a sampled call: the real operands as they were
  std::vector<at::Tensor> noisy_;   // and wide_ with noise
  std::size_t list_size_ = 0;       // for a listwise operator
  Sample real_before_;              // for an update within a loop
  Sample twin_before_;
  Measurement measured_;
  Trace statistic_;  // for results that only accompany the first
};

}  // namespace freebench::shadow
