// The handler behind `same` and `isolated`: it keeps a trace of each run under the shadow.
//
// All runs are one step, so that what one of them leaves in a cache keeps its twin for the next.
#pragma once

#include <deque>
#include <set>

#include "grad/first_difference.h"
#include "handlers/twin_handler.h"

namespace freebench::handlers {

/// A place where the twins took over the program's rounding, so that those of two runs may differ for no
/// fault.
struct TrackingGap {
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
    bool depends_on_batch;  ///< the kernel has been run at both sizes, and has shown that
  };

  // Each of these is filled if it is there when the run begins.
  std::optional<compare::ValueTable> values;
  std::optional<grad::Tape> tape;  ///< it is given up at the twins' memory limit
  std::optional<grad::Masks> non_finite;
  const Trace* beside = nullptr;  ///< in whose values to look for `other_bits`

  bool is_positional = false;  ///< its values are paired only with those at the same index of the same line

  std::vector<rules::Kernel> kernels;
  std::vector<at::DimVector> shapes;  ///< of the first result of each
  std::vector<Result> results;
  std::vector<TrackingGap> tracking_gaps;
  std::optional<OtherBits> other_bits;
  std::optional<std::size_t> first_nan;
  std::vector<grad::Seed> deciders;  ///< with a tape: the values from which choices were made
  bool sets_choices_aside = false;
  const Precision* precision = nullptr;  ///< the coarsest, like the next
  const Precision* wide = nullptr;

  /// What stands in a table for the values of one of its kernels.
  [[nodiscard]] at::Tensor keys_of(std::size_t position, const at::Tensor& values) const;
};

class Tracer final : public TwinHandler {
 public:
  using Program = std::function<std::vector<at::Tensor>()>;

  Tracer(Context& context, perturb::Shadow& shadow) : TwinHandler(context, shadow) {
    shadow.keeps_gradients = shadow.keeps_digits = true;
    shadow.may_use_host = false;
  }

  /// Runs the program, and fills the trace in. Throws what the program throws, or std::invalid_argument.
  Trace trace(const Program& program, Trace wanted);
  [[nodiscard]] Context& context() const { return context_; }

  /// From now on a quantiser counts as part of the mathematics, and not as rounding.
  void keep_quantizers() { shadow_.quantizes_twins = true; }

  Judge before(CheckedCall& checked, perturb::TwinRun& run) override;

 private:
  void note_values(const CheckedCall& checked, const perturb::TwinRun& run, const ResultPair& pair);
  Measurement note(const CheckedCall& checked, const perturb::TwinRun& run);
  void note_choices(const CheckedCall& checked, const perturb::TwinRun& run);
  void note_tracking_gap(const char* what, double limit);

  void is_read(const at::Tensor& tensor, perturb::Twin* twin) override;
  void not_followed(perturb::Twin& /*choices*/) override { trace_.sets_choices_aside = true; }
  void on_gap(perturb::Gap gap) override;
  void dropped(std::int64_t twins) override;

  /// For a result that the program has taken out of torch and brought back: the twin of what it read.
  [[nodiscard]] at::Tensor wide_value_of(const at::Tensor& result) const;

  Trace trace_;
  std::deque<Trace::Result> reads_;  // the last ones of this run
  std::int64_t runs_ = 0;
};

}  // namespace freebench::handlers
