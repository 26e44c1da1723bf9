// Note [Where a NaN began]
// Each storage remembers the worst that it holds, and the call where that began. A result that is not finite
// inherits the origin of its worst input, or is an origin itself if it has none. An origin is a finding once
// it reaches the loss, a gradient or a weight. So an infinity that a later call makes harmless needs no rule.
//
// A -inf that the program passed as a number is a mask, and so is that of a site which has been harmless for
// a whole step. What a later call makes of it is that call's fault.
//
// The scan of catch_nan feeds it every call. The shadow feeds it the kernels whose results are not finite,
// and adds the cause that the twins show.
#pragma once

#include <boost/container/small_vector.hpp>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "common/label.h"
#include "common/measures.h"
#include "common/operator.h"
#include "common/precision.h"
#include "rules/verdict.h"

namespace freebench {
class Batch;
}

namespace freebench::rules {

struct Cause;

/// From the best to the worst.
enum class Finiteness : std::uint8_t { kFinite, kMinusInfinity, kInfinity, kNan };
Finiteness finiteness_of(const Extremes& values);

enum class NanSource : std::uint8_t {
  kComputed,
  kConstant,
  // In a tensor that no scanned call wrote.
  kBatch,
  kWeight,
  kUninitialised,
  kSaved,  ///< by a forward call, for its backward
  kOtherRank,
  kUnscanned,  ///< it may have been written while nothing was scanned
};

enum class Reach : std::uint8_t {
  kNothing,
  kLoss,
  kGradient,
  kWeight,
  kRead,
  kOutput,
  kKept,
  kUnchecked,
  kModelInput
};
/// As a finding has it.
const char* name_of(Reach reach);

struct NanOrigin {
  Label label;
  const Operator* op;
  NanSource source;
  Finiteness held;
  const Precision* precision;
  std::vector<std::int64_t> shape;
  std::int64_t order;
  double largest_input = 0;
  std::optional<Label> mask;        ///< the origin of an input's -inf
  std::optional<Label> became_nan;  ///< where, if it began as an infinity
  std::set<Reach> reached;
  bool is_entered = false;
  bool has_stopped = false;
  bool was_harmless = false;  ///< a later call has made finite values of it
  bool is_skipped = false;    ///< it began while a loss scaler skipped the step
  bool follows_scaled_seed = false;
  std::weak_ptr<Cause> cause;

  // Only where the call's tensors were still there.
  std::optional<NonFinite> counts;
  std::shared_ptr<const CallSnapshot> snapshot;
  std::shared_ptr<const Batch> batch;

  /// Programs keep infinities and NaNs of their own making, such as masks or the best loss so far.
  [[nodiscard]] bool may_be_deliberate() const {
    return source != NanSource::kComputed || was_harmless || (mask && held != Finiteness::kNan);
  }
};

struct StorageState {
  Finiteness held = Finiteness::kFinite;
  double largest = 0;
  std::shared_ptr<NanOrigin> origin;  ///< null while it is finite
  bool is_written = false;            ///< by a scanned call
};

struct ScannedTensor {
  std::shared_ptr<StorageState> storage;
  /// Without them, an input holds what its storage does, and a result what its inputs do.
  std::optional<Extremes> values;
  const Precision* precision = nullptr;
  std::vector<std::int64_t> shape;
  bool is_result = false;
  bool covers_storage = false;
  bool is_seed = false;                     ///< it is one number, which backward has made from single numbers
  bool may_be_loss = false;                 ///< it is one number, which requires a gradient
  NanSource source = NanSource::kComputed;  ///< of what no earlier call explains
  std::shared_ptr<const Label> allocation;  ///< of an uninitialised one
  Reach reaches = Reach::kNothing;
};

struct ScannedCall {
  Label label;  ///< with a place, if any tensor is not finite
  const Operator* op = nullptr;
  boost::container::small_vector<ScannedTensor, 2> tensors;  ///< inputs first
  std::shared_ptr<const Batch> batch;
};

/// Takes the calls in the order in which they were made.
class NanOrigins {
 public:
  /// Returns the origin that a result has become, unless its site has been as bad before without harm.
  std::shared_ptr<NanOrigin> add(const ScannedCall& call);
  /// A collective, whose results have not arrived. What this rank has sent explains what they will hold.
  void exchanged(const ScannedCall& call);
  /// A program may skip a step whose loss is not finite, and neither keep nor read that. Call it before
  /// `due`.
  void reach_skipped_losses();
  void backward_ran() { has_backward_ = true; }
  /// A loss scaler has looked at the gradients. Its scale is not always known.
  void scaler_ran(std::optional<double> scale);
  /// It has found an overflow and skips this step, until it has been updated.
  void scaler_skips(bool skips) { has_skipped_ |= scaler_skips_ = skips; }
  /// A call in backward has made one number of this size from others, as it does from a loss scale.
  void seed_became(double size) { is_scaled_ = is_scaled_ || size > 1; }

  /// Whether the program has thrown away the gradients that were not finite, with its weights unharmed. Until
  /// that is known it is taken to. A scaler that is written in plain operators shows only so.
  void were_discarded(bool were) { were_kept_ = !were; }
  [[nodiscard]] bool asks_for_discards() const { return is_scaled_ && !of_this_step_.empty(); }

  [[nodiscard]] bool has_scaler() const { return scale_.has_value(); }

  /// Returns whether that counts against the storage's origin.
  bool reach(const StorageState& storage, Reach what);
  /// Whether it would learn something from the inputs of a call whose results are finite.
  [[nodiscard]] bool awaits_use() const { return !unused_.expired() && !unused_.lock()->was_harmless; }
  /// Why it is only a note; empty if it is a finding.
  [[nodiscard]] const char* excuse_of(const NanOrigin& origin) const;

  /// Those that have reached something and are not entered yet, earliest first.
  [[nodiscard]] const std::vector<std::shared_ptr<NanOrigin>>& due() const { return due_; }
  [[nodiscard]] Verdict verdict(const NanOrigin& origin) const;
  /// After those have been entered.
  void end_step();

 private:
  using Site = std::tuple<const std::string*, Stage, const Place*>;
  static Site site_of(const Label& label) { return {label.op, label.stage, label.place}; }

  std::shared_ptr<NanOrigin> begin(const ScannedCall& call, const ScannedTensor& tensor, Finiteness held);
  [[nodiscard]] bool is_mask(const NanOrigin& origin) const;
  /// Returns what the input holds.
  Finiteness read(const ScannedCall& call, const ScannedTensor& input);
  /// What a call's tensors have shown so far.
  struct Seen {
    std::shared_ptr<NanOrigin> inherited, made;
    std::tuple<bool, Finiteness, std::int64_t> worst;
    double largest_input = 0;
    bool is_news = false;
  };
  void add_input(const ScannedCall& call, const ScannedTensor& each, Seen& seen);
  void add_result(const ScannedCall& call, const ScannedTensor& each, Seen& seen);

  std::map<Site, Finiteness> harmless_;
  std::map<Site, std::shared_ptr<NanOrigin>> of_this_step_;  // the last of each site
  std::map<Site, std::shared_ptr<NanOrigin>> in_forward_;  // what this step's forward calls have met or made
  std::vector<std::shared_ptr<NanOrigin>> due_;
  std::map<Site, StorageState> losses_;  // of this step, and not finite
  std::int64_t count_ = 0;
  std::optional<double> scale_;
  std::weak_ptr<NanOrigin> unused_;  // the last infinity that a call has computed
  bool scaler_skips_ = false;
  bool has_skipped_ = false;  // in this step
  bool has_backward_ = false;
  bool is_scaled_ = false;
  bool were_kept_ = false;
};

/// What a finding says of an origin, but for whether it is excused.
Verdict describe(const NanOrigin& origin);

}  // namespace freebench::rules
