// The handler behind `same` and `isolated`: it keeps a trace of each run under the shadow.
//
// All runs are one step, so that what one of them leaves in a cache keeps its twin for the next.
#pragma once

#include <set>

#include "grad/first_difference.h"
#include "handlers/handler.h"
#include "perturb/shadow/shadow.h"

namespace freebench::handlers {

/// A place where the twins took over the program's rounding, so that those of two runs may differ for no
/// fault.
struct Doubt {
  std::size_t position;  ///< of the next kernel
  const Place* place;
  const char* what;
  double limit;                   ///< the gap that it explains
  std::set<std::uint64_t> flips;  ///< if it is a choice: one that both runs flip alike explains nothing
};

struct Trace {
  struct Result {
    at::Tensor tensor;  ///< the program's, which a later run may overwrite
    perturb::TwinRef twin;
    at::Tensor real;  ///< copies
    at::Tensor wide;
  };
  struct OtherBits {
    std::size_t position;
    compare::ValueTable::Bits bits;
  };

  // Each of these is filled if it is there when the run begins.
  std::optional<compare::ValueTable> values;
  std::optional<grad::WideGraph> graph;  ///< it is given up at the twins' memory limit
  std::optional<grad::Masks> non_finite;
  const compare::ValueTable* beside = nullptr;  ///< in which to look for `other_bits`

  bool is_positional = false;  ///< its values are paired only with those at the same index of the same line

  std::vector<rules::Kernel> kernels;
  std::vector<Result> results;
  std::vector<Doubt> doubts;
  std::optional<OtherBits> other_bits;
  std::optional<std::size_t> first_nan;
  std::vector<grad::Seed> deciders;  ///< with a graph: the values from which choices were made
  bool sets_choices_aside = false;
  const Precision* precision = nullptr;  ///< the coarsest, like the next
  const Precision* wide = nullptr;

  /// What stands in a table for the values of one of its kernels.
  [[nodiscard]] at::Tensor keys_of(std::size_t position, const at::Tensor& values) const;
};

class Tracer final : public Handler, private perturb::TwinObserver {
 public:
  using Program = std::function<std::vector<at::Tensor>()>;

  Tracer(Context& context, perturb::Runner& runner);

  /// Runs the program, and fills the trace in. Throws what the program throws, or std::invalid_argument.
  Trace trace(const Program& program, Trace wanted);
  /// For work on traces.
  void exclusively(c10::function_ref<void()> work) { shadow_.exclusively(work); }
  [[nodiscard]] Context& context() const { return context_; }

  /// Whether a quantiser counts as part of the mathematics, and not as rounding.
  bool keeps_quantizers = false;

  std::optional<Skip> before(Trial& trial) override;
  compare::Lazy<Measurement> handle(Trial& trial) override;

 private:
  void note_values(const ResultPair& pair);
  void note_choices(const Trial& trial);
  void doubt(const char* what, double limit);

  [[nodiscard]] bool keeps_gradients() const override { return true; }
  [[nodiscard]] bool quantizes_twins() const override { return keeps_quantizers; }
  void is_read(const at::Tensor& tensor, perturb::Twin* twin) override;
  void not_followed(perturb::Twin& /*choices*/) override { trace_.sets_choices_aside = true; }
  void loses_levels() override { doubt("quantised values are packed", rules::kAllNoise); }
  void unchecked() override;
  void was_written_unseen() override { unchecked(); }
  void dropped(std::int64_t twins) override;

  perturb::Shadow& shadow_;
  Trace trace_;
  std::int64_t runs_ = 0;
};

}  // namespace freebench::handlers
