// What a judgement may ask about a kernel's operands.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "compare/measures.h"
#include "compare/statistics.h"
#include "intercept/replay.h"

namespace freebench::shadow {

/// What the operands held before the call, as far as can still be told.
struct Handed {
  bool nan = false;
  bool infinity = false;
  bool zero = false;
  bool as_constant = false;
};

/// It measures only when it is asked, unless it was told to measure ahead.
class Operands {
 public:
  /// Both must outlast it, or the call of measure_ahead().
  Operands(const intercept::Replay& replay, const std::vector<at::Tensor>& wide)
      : replay_(&replay), wide_(&wide) {}

  /// For a step that defers. Traces will tell what the operands for which `is_traced` is true held.
  void measure_ahead(compare::Readout& readout, c10::function_ref<bool(std::size_t)> is_traced);

  [[nodiscard]] std::size_t count() const { return ahead_ ? ahead_->count : replay_->operands().size(); }
  [[nodiscard]] bool has_floating() const;
  [[nodiscard]] Handed handed() const;
  /// The error of a small view may be far from that of its whole storage.
  [[nodiscard]] double error_of_small_views() const;
  /// The norm and the size of the only operand, which has no trace.
  [[nodiscard]] std::pair<double, std::int64_t> only_operand() const;

 private:
  struct Content {
    compare::Later<compare::Summary> summary;
    std::int64_t count;
    bool is_constant;  // a Python number
  };
  using Views = std::vector<compare::Later<compare::Measures>>;
  struct Ahead {
    std::size_t count;
    bool has_floating;
    bool has_non_finite_constant;
    std::vector<Content> contents;
    Views small_views;
  };

  [[nodiscard]] bool has_non_finite_constant() const;
  std::vector<Content> contents(compare::Readout* readout,
                                c10::function_ref<bool(std::size_t)> is_left_out) const;
  Views small_views(compare::Readout* readout) const;

  const intercept::Replay* replay_;
  const std::vector<at::Tensor>* wide_;
  std::optional<Ahead> ahead_;
};

}  // namespace freebench::shadow
