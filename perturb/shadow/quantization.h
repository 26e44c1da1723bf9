// Recognises quantisation, one kernel at a time.
//
// Note [Twins pass through quantisation]
// The wide run is the unquantised one: the twin of a quantised tensor holds the scaled values, neither
// rounded nor clamped, and is floating even where the tensor holds integers. A quantiser is
//   - a cast to float8, or of scaled data to a small integer;
//   - a rounding of data that was scaled by its own range;
//   - a rounding and a clamp to an integer format's range, in either order;
//   - one of torch's fake_quantize operators.
// A rounding or a clamp alone is ordinary arithmetic, as in x - round(x). So its twin is rounded too, and
// only keeps what that took away for a few calls. A scale is a choice, not a value: where it is rounded, the
// twin takes the program's.
#pragma once

#include "compare/quantize.h"
#include "perturb/checked_call.h"
#include "perturb/shadow/twins.h"

namespace freebench::perturb {

/// From a rounding to its end: a straight-through estimator's two sums, a zero point, two clamps and a cast.
inline constexpr int kLongestQuantizer = 6;

class Quantization {
 public:
  /// The call is a quantiser, or its last step.
  struct Step {
    compare::Quantized tensors;  ///< `high` is 0 if the range is unknown
    const Precision* format;     ///< null for integers of an unknown range
    bool truncates = false;
    bool is_biased = false;  ///< it truncates with nothing added first, such as a half or noise
    bool is_shifted = false;
    std::optional<Label> clamped_at;
    std::size_t result = 0;
  };

  /// Before the twins are gathered.
  Quantization(Twins& twins, CheckedCall& checked);

  /// Whether the second run takes this integer operand as floating.
  [[nodiscard]] bool widens(std::size_t operand) const;
  /// Whether the call has float8 tensors, or integers with floating twins.
  [[nodiscard]] bool has_narrow_levels() const { return on_integers_ || has_float8_; }
  [[nodiscard]] bool reads_levels() const { return reads_levels_; }
  /// Whether its result may yet turn out to be quantised.
  [[nodiscard]] bool is_tentative() const { return pending_.has_value(); }

  /// Before the real call, for one that scales levels back; see compare::error_of_wrong_axis.
  [[nodiscard]] double error_of_wrong_axis() const;

  /// After they are, and before the real call.
  void prepare(std::span<at::Tensor> wide, at::ScalarType dtype);
  /// After the real call, and before the second run.
  void ran();
  /// Whether it rounds a scale, so that the twin takes the program's.
  [[nodiscard]] bool rounds_scale() const;
  /// Before a result's twin is stored; and after.
  void adjust(ResultPair& pair) const;
  [[nodiscard]] Lineage lineage_of(const ResultPair& pair) const;

  std::optional<Step> step;

 private:
  enum class Part : std::uint8_t { kNone, kMoves, kAdds, kMultiplies, kRounds, kFloors, kClamps };

  void find_part();
  void find_bounds();
  void find_role();
  void find_role_of_product(Lineage::Role furthest, const intercept::Operand* scale);
  void find_step();
  void begin_step(const PendingRounding& earlier, const Precision* format, std::pair<double, double> bounds,
                  bool truncates);
  void begin_pending();
  void undo_fake_quantization(Step& made) const;
  [[nodiscard]] const at::Tensor& source() const { return replay_.operands()[source_].tensor; }
  [[nodiscard]] const Lineage& lineage(std::size_t operand) const;
  [[nodiscard]] c10::IValue argument(std::string_view name) const;

  CheckedCall& checked_;
  intercept::Replay& replay_;
  c10::SmallVector<Lineage, 2> lineages_;  // of the operands
  Part part_ = Part::kNone;
  std::size_t source_ = 0;                // the operand whose values it rounds or moves
  std::optional<at::ScalarType> target_;  // of a cast or a copy
  std::optional<std::pair<double, double>> bounds_;
  Lineage made_;
  std::optional<PendingRounding>
      pending_;  // until the result is there, with the earlier values themselves or their difference
  bool on_integers_ = false;
  bool has_float8_ = false;
  bool reads_levels_ = false;
};

}  // namespace freebench::perturb
