// One kernel call and its second run on the twins.
#pragma once

#include <optional>
#include <vector>

#include "intercept/replay.h"
#include "shadow/judgement.h"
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

  /// After it: runs, measures, and stores the results' twins. Throws Skipped. So may reading the result,
  /// which must be done through the agenda, and at once: in a step that defers, that makes the judgement.
  compare::Later<Measurement> finish(const intercept::Call& call, Finishing how);

  /// Instead of finish(), or after it has thrown.
  void abandon();

 private:
  using Result = Judgement::Result;

  [[nodiscard]] const Label& label() const { return judgement_.named().label; }
  [[nodiscard]] bool is_backward() const { return label().stage == Stage::kBackward; }
  [[nodiscard]] std::optional<at::ScalarType> floating_dtype() const;
  void gather(std::size_t index);
  void watch_increment();
  void prepare_probes();

  [[nodiscard]] std::vector<at::Tensor> run_twin(const std::vector<at::Tensor>& results) const;
  [[nodiscard]] std::shared_ptr<const Recording> record() const;
  bool varies(const at::Tensor& result);
  /// Fills in `result`. Returns false if it is to have no twin, whatever its values.
  bool observe(const at::Tensor& real, const at::Tensor& twin, Result& result);
  bool observe_integers(const at::Tensor& real, const at::Tensor& twin, Result& result);
  void judge_and_store(const at::Tensor& real, const at::Tensor& twin, Result result, bool is_internal);
  TwinRef store(const at::Tensor& real, const at::Tensor& values, std::optional<std::size_t> written,
                bool is_internal);

  Shadow& shadow_;
  intercept::Replay replay_;
  at::ScalarType dtype_ = at::kDouble;
  c10::SmallVector<TwinRef, 4> twins_;  // one per operand, like the three below
  std::vector<at::Tensor> wide_;
  std::vector<at::Tensor> repeat_;  // for a sampled call: the real operands as they were
  std::vector<at::Tensor> noisy_;   // and wide_ with noise
  Sample real_before_;              // for an update within a loop
  Sample twin_before_;
  Judgement judgement_;
  std::vector<std::pair<Result, std::shared_ptr<Trace>>> put_off_;
};

}  // namespace freebench::shadow
