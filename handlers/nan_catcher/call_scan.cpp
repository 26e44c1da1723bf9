// The scan of one call.
#include <c10/core/GradMode.h>

#include "compare/precision.h"
#include "compare/statistics.h"
#include "handlers/nan_catcher/nan_catcher.h"
#include "intercept/internal_ops_guard.h"
#include "intercept/traverse.h"

namespace freebench::handlers {

class CallScan {
 public:
  CallScan(NanCatcher& catcher, intercept::Call& call, Outcome& outcome)
      : catcher_(catcher), context_(catcher.context_), call_(call), op_(call.op()), outcome_(outcome) {}

  /// Returns what an optimizer is about to write for the first time since backward.
  std::optional<NanCatcher::Update> begin() {
    first_node_ = intercept::next_node().sequence;
    is_in_backward_ = intercept::running_node().has_value();
    label() = {.op = op_.name,
               .stage = is_in_backward_ ? context_.locator.current_stage() : Stage::kForward,
               .step = context_.locator.step(),
               .layer = kScanLayer};
    event_.call.op = &op_;
    gather();
    if (!is_in_backward_ && (!op_.writes || op_.is(Family::kOpaque)) && !op_.skip &&
        (has_parameter_ || c10::GradMode::is_enabled()))
      add_to_batch();

    const std::scoped_lock lock(catcher_.mutex_);
    if (!is_in_backward_ && !catcher_.made_in_backward_.empty() && !intercept::is_joined_thread())
      catcher_.backward_ended();
    auto& counts = catcher_.counts_;
    if (counts.size() <= op_.id) counts.resize(op_.id + 1);
    label().ordinal = counts[op_.id].at(static_cast<std::size_t>(label().stage))++;
    if (op_.skip == Skip::kCollective || only_keeps_books(op_)) return std::nullopt;
    is_delivery_ = delivers();
    if (is_delivery_) return std::nullopt;
    bool is_update = false;
    bool writes_weight = false;
    for (Operand& each : operands_) {
      if (!each.is_weight && !each.is_written && !is_on_device_) continue;
      ScannedStorages::Entry& entry = storages()[each.tensor];
      entry.is_weight = entry.is_weight || each.is_weight;
      is_update = is_update || (each.is_written && !entry.is_gradient);
      writes_weight = writes_weight || (each.is_written && entry.is_weight);
      // The host's memory may be written by anybody, and is read here for the last time before it leaves.
      const bool leaves_host = is_on_device_ && each.tensor.is_cpu();
      if (each.is_read && (is_on_device_ || each.is_written)) {
        const bool is_saved = label().stage == Stage::kBackward && entry.source == rules::NanSource::kBatch;
        add_input(each, entry, leaves_host || (!storages().is_known(entry) && !is_saved));
      }
    }
    return is_update ? first_update(writes_weight) : std::nullopt;
  }

  std::optional<NanCatcher::Update> first_update(bool writes_weight) {
    if (is_in_backward_ || c10::GradMode::is_enabled()) return std::nullopt;
    if (writes_weight && std::exchange(catcher_.awaits_weights_, false))
      return NanCatcher::Update::kOfWeights;
    return std::exchange(catcher_.awaits_update_, false) ? std::optional(NanCatcher::Update::kOfState)
                                                         : std::nullopt;
  }

  void end() {
    if (op_.skip == Skip::kCollective) return end_collective();
    if (is_delivery_) return outcome_.skipped(Skip::kCollective);
    if (only_keeps_books(op_) || op_.skip == Skip::kView) return end_bookkeeping();
    const Results results = results_of_call();
    if (op_.is(Family::kUninitialised)) return end_uninitialised(results);

    bool needs_inputs = false;
    bool is_large = false;
    c10::SmallVector<std::optional<Extremes>, 2> values(results.size());
    std::string finiteness;
    for (std::size_t i = 0; i < results.size(); ++i) {
      // A copy to the host may not have arrived yet.
      if (!results[i].is_cpu() || (is_on_device_ && !op_.is(Family::kOpaque))) continue;
      std::optional<intercept::InternalOpsGuard> internal;
      if (!compare::has_extremes_kernel(results[i])) internal.emplace();
      const Extremes& found = values[i].emplace(compare::extremes(results[i]));
      const Precision& precision = compare::format_of(results[i].scalar_type());
      const rules::Finiteness held = rules::finiteness_of(found);
      finiteness += static_cast<char>('0' + static_cast<int>(held));
      needs_inputs = needs_inputs || held != rules::Finiteness::kFinite;
      is_large = is_large || rules::is_large(rules::largest_of(found, precision), precision);
    }
    const bool needs_place = needs_inputs || is_large || !is_all_finite() ||
                             std::ranges::any_of(results, [](const auto& each) { return !each.is_cpu(); });
    if (needs_inputs && call_.opaque() != nullptr && !is_on_device_) call_.opaque()->non_finite = finiteness;
    name(needs_place);
    if (results.empty())
      return outcome_.skipped(unread_result_.value_or(is_view_ ? Skip::kView : Skip::kNotFloating));
    if (const std::shared_ptr<rules::NanOrigin> origin = add(results, values, needs_inputs))
      study(*origin, results);
    if (unread_result_) outcome_.skipped(*unread_result_);
  }

 private:
  struct Operand {
    at::Tensor tensor;
    const Argument* argument;
    bool is_read;
    bool is_written;
    bool is_lost;  // the call may use it as scratch memory
    bool is_weight;
    bool is_added = false;
  };
  using Results = c10::SmallVector<at::Tensor, 2>;

  Label& label() { return event_.call.label; }
  ScannedStorages& storages() { return catcher_.storages_; }

  static bool has_non_finite_number(const c10::IValue& value, const Argument& argument) {
    const auto is_one = [](const c10::IValue& item) {
      return item.isDouble() && !std::isfinite(item.toDouble());
    };
    const bool has_numbers = value.isDoubleList() || (value.isList() && !argument.holds_tensors);
    return has_numbers ? std::ranges::any_of(value.toListRef(), is_one) : is_one(value);
  }

  void gather() {
    const std::span<c10::IValue> values = call_.values();
    if (!op_.writes && call_.opaque() == nullptr) arguments_.assign(values.begin(), values.end());
    for (std::size_t i = 0; i < values.size(); ++i) {
      const Argument& argument = op_.arguments[i];
      has_constant_ = has_constant_ || has_non_finite_number(values[i], argument);
      if (!argument.holds_tensors) continue;
      intercept::for_each_tensor(values[i], [&](const at::Tensor& given) {
        std::optional<Skip> unread;
        at::Tensor tensor = scannable(given, unread);
        has_unread_input_ = has_unread_input_ || unread;
        if (!unread && !given.is_cpu() && !given.is_meta()) device_ = given.device();
        if (!tensor.defined()) return;
        if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
          has_constant_ = has_constant_ || (tensor.scalar_type() == at::kDouble &&
                                            !std::isfinite(*tensor.const_data_ptr<double>()));
          return;
        }
        const bool requires_grad = given.requires_grad();
        has_parameter_ = has_parameter_ || requires_grad;
        operands_.push_back({.tensor = std::move(tensor),
                             .argument = &argument,
                             .is_read = op_.skip != Skip::kFactory && !op_.overwrites(i),
                             .is_written = argument.use != Argument::Use::kRead && !argument.is_scratch,
                             .is_lost = argument.is_scratch,
                             .is_weight = requires_grad && given.is_leaf()});
      });
    }
    is_on_device_ = !device_.is_cpu();
  }

  /// Whether a backend puts what it has received into place. The lock is held.
  bool delivers() {
    return op_.is(Family::kDelivers) && operands_.size() == 2 && !is_on_device_ &&
           storages()[operands_[0].tensor].source == rules::NanSource::kOtherRank &&
           !storages().is_known(storages()[operands_[1].tensor]);
  }

  void locate() {
    if (label().place == nullptr) context_.locator.name(label(), op_);
  }

  void add_to_batch() {
    if (!has_parameter_ && catcher_.has_open_batch()) return;
    locate();
    if (label().place->is_in_module || (has_parameter_ && c10::GradMode::is_enabled()))
      catcher_.add_to_batch(call_, *label().place, device_);
  }

  /// With `measures` it is scanned. The lock is held.
  void add_input(Operand& operand, ScannedStorages::Entry& entry, bool measures) {
    const at::Tensor& tensor = operand.tensor;
    operand.is_added = true;
    rules::ScannedTensor scanned{.storage = entry.state, .source = storages().source_of(entry)};
    if (scanned.source == rules::NanSource::kUninitialised) scanned.allocation = entry.allocation;
    // How Python hands over a number that is assigned to an element.
    if (scanned.source == rules::NanSource::kBatch && tensor.is_cpu() &&
        tensor.storage().nbytes() == tensor.itemsize() && tensor.dim() == 0)
      scanned.source = rules::NanSource::kConstant;
    if (scanned.source == rules::NanSource::kBatch && label().stage == Stage::kBackward &&
        !storages().is_known(entry))
      scanned.source = rules::NanSource::kSaved;
    if (!measures) return event_.call.tensors.push_back(std::move(scanned));
    catcher_.measure(event_, tensor, std::move(scanned));
    if (event_.call.tensors.back().covers_storage && !tensor.is_cpu()) storages().know(entry);
  }

  [[nodiscard]] bool is_all_finite() const {
    return event_.late.empty() &&
           std::ranges::all_of(event_.call.tensors, [](const rules::ScannedTensor& each) {
             return !each.values || rules::finiteness_of(*each.values) == rules::Finiteness::kFinite;
           });
  }

  Results results_of_call() {
    Results results;
    for (const Operand& each : operands_) {
      if (each.is_written && each.tensor.numel() > 0 && each.tensor.storage().nbytes() > 0)
        results.push_back(each.tensor);
    }
    for (const c10::IValue& value : call_.values()) {
      intercept::for_each_tensor(value, [&](const at::Tensor& made) {
        at::Tensor tensor = scannable(made, unread_result_);
        if (!tensor.defined()) return;
        const bool is_old = std::ranges::any_of(operands_, [&](const Operand& each) {
          return !each.is_lost && intercept::storage_of(each.tensor) == intercept::storage_of(tensor);
        });
        is_old ? void(is_view_ = true) : results.push_back(std::move(tensor));
      });
    }
    return results;
  }

  /// Backward finds its lines by the nodes that forward's calls claim. A custom Function's is made before its
  /// first.
  void name(bool needs_place) {
    thread_local std::uint64_t claimed = 0;
    const std::uint64_t next = intercept::next_node().sequence;
    const bool claims =
        label().stage == Stage::kForward &&
        (next != first_node_ || (next != claimed && !is_in_backward_ && !c10::GradMode::is_enabled()));
    if (needs_place || claims) locate();
    if (claims) context_.locator.claim_nodes(label(), op_);
    if (!is_in_backward_ || claims) claimed = next;
  }

  [[nodiscard]] bool is_seed() const {
    return is_in_backward_ && !operands_.empty() &&
           std::ranges::all_of(operands_, [](const Operand& each) { return each.tensor.numel() == 1; });
  }

  bool may_be_loss(const at::Tensor& result) {
    return has_parameter_ && c10::GradMode::is_enabled() && label().stage == Stage::kForward &&
           result.numel() == 1;
  }

  std::shared_ptr<rules::NanOrigin> add(const Results& results,
                                        std::span<const std::optional<Extremes>> values, bool needs_inputs) {
    using rules::NanSource;
    using rules::Reach;
    const std::scoped_lock lock(catcher_.mutex_);
    for (Operand& each : operands_) {
      if (each.is_read && !each.is_added && (needs_inputs || catcher_.log_.origins.awaits_use()))
        add_input(each, storages()[each.tensor], needs_inputs && !each.is_lost);
    }
    for (std::size_t i = 0; i < results.size(); ++i) {
      ScannedStorages::Entry& entry = storages()[results[i]];
      if (label().stage == Stage::kBackward && !entry.is_weight) {
        entry.is_gradient = true;
        catcher_.made_in_backward_.push_back(intercept::storage_of(results[i]));
      }
      rules::ScannedTensor scanned{.storage = entry.state,
                                   .values = values[i],
                                   .is_result = true,
                                   .is_seed = is_seed(),
                                   .may_be_loss = may_be_loss(results[i]),
                                   .source = has_constant_       ? NanSource::kConstant
                                             : has_unread_input_ ? NanSource::kUnscanned
                                                                 : NanSource::kComputed,
                                   .reaches = entry.is_weight                         ? Reach::kWeight
                                              : entry.is_gradient && !is_in_backward_ ? Reach::kGradient
                                                                                      : Reach::kNothing};
      // A launch for each item would cost more than an optimizer's own few.
      const bool is_inferred =
          results[i].is_cpu() ? !values[i] : op_.is(Family::kListwise) && !entry.is_weight;
      if (is_inferred) {
        scanned.precision = &compare::format_of(results[i].scalar_type());
        scanned.covers_storage = results[i].nbytes() >= results[i].storage().nbytes();
        event_.call.tensors.push_back(std::move(scanned));
      } else {
        catcher_.measure(event_, results[i], std::move(scanned));
      }
      if (!event_.call.tensors.back().covers_storage) continue;
      storages().know(entry);
      entry.source = NanSource::kBatch;
    }
    if (label().place != nullptr) event_.call.batch = catcher_.batch_;
    named_ = label();
    return catcher_.log_.add(std::move(event_));
  }

  /// While the call's tensors are still there.
  void study(rules::NanOrigin& origin, const Results& results) {
    if (origin.source == rules::NanSource::kConstant && origin.held == rules::Finiteness::kMinusInfinity)
      return;
    std::optional<intercept::Replay> replay;
    std::vector<c10::IValue> arguments(arguments_.begin(), arguments_.end());
    if (!arguments.empty() && !op_.skip) replay.emplace(intercept::Call(call_, arguments));
    const intercept::InternalOpsGuard internal;
    std::optional<NonFinite> counts;
    for (const at::Tensor& each : results) {
      if (counts || !each.is_cpu() || each.sizes() != origin.shape) continue;
      const compare::Moments found = compare::summary(each)->finite;
      if (found.nans + found.above + found.below > 0)
        counts = {.nan = found.nans, .infinite = found.above + found.below};
    }
    std::shared_ptr<const CallSnapshot> snapshot;
    if (replay && !replay->skip_reason() && named_.op == op_.name) {
      replay->prepare(/*keep_operands=*/false);
      snapshot = context_.reproducers.record(named_, *replay);
    }
    const std::scoped_lock lock(catcher_.mutex_);
    origin.counts = counts;
    origin.snapshot = std::move(snapshot);
  }

  void end_uninitialised(const Results& results) {
    outcome_.skipped(Skip::kFactory);
    if (!results.empty()) locate();
    const std::scoped_lock lock(catcher_.mutex_);
    for (const at::Tensor& each : results) {
      ScannedStorages::Entry& entry = storages()[each];
      entry.source = rules::NanSource::kUninitialised;
      entry.allocation = std::make_shared<const Label>(label());
    }
  }

  /// What it has received is scanned when the program uses it, by when the program has waited for it.
  void end_collective() {
    outcome_.skipped(Skip::kCollective);
    Results received = results_of_call();
    const std::scoped_lock lock(catcher_.mutex_);
    for (const Operand& each : operands_) {
      const ScannedStorages::Entry& entry = storages()[each.tensor];
      const bool is_output = each.argument->name.starts_with("output");
      const rules::Reach reaches = entry.is_gradient ? rules::Reach::kGradient : rules::Reach::kNothing;
      if (!is_output && !op_.is(Family::kOnlyReceives))
        event_.call.tensors.push_back({.storage = entry.state, .reaches = reaches});
      if (!each.argument->name.starts_with("input") && !op_.is(Family::kOnlySends))
        received.push_back(each.tensor);
    }
    for (const at::Tensor& each : received) {
      ScannedStorages::Entry& entry = storages()[each];
      entry.source = rules::NanSource::kOtherRank;
      entry.known_in = -1;
      event_.call.tensors.push_back({.storage = entry.state, .is_result = true});
      if (context_.options.stop_on_nan && op_.is(Family::kReductions))
        catcher_.received_.emplace_back(each.getIntrusivePtr());
    }
    event_.instead = [&origins = catcher_.log_.origins](const rules::ScannedCall& call) {
      origins.exchanged(call);
    };
    catcher_.log_.add(std::move(event_));
  }

  void end_bookkeeping() {
    outcome_.skipped(op_.skip.value_or(Skip::kBookkeeping));
    if (operands_.empty()) return;
    const std::scoped_lock lock(catcher_.mutex_);
    rules::NanOrigins& origins = catcher_.log_.origins;
    if (op_.is(Family::kScalerChecks)) {
      catcher_.log_.then([&origins] { origins.scaler_ran(std::nullopt); });
    } else if (op_.is(Family::kScalerUpdates)) {
      catcher_.measure(event_, operands_[0].tensor, {});
      event_.instead = [&origins](const rules::ScannedCall& call) {
        origins.scaler_ran(call.tensors[0].values.value_or(Extremes()).above);
      };
      catcher_.log_.add(std::move(event_));
    } else if (const ScannedStorages::Entry* entry =
                   storages().find(intercept::storage_of(operands_[0].tensor))) {
      catcher_.add_reach({entry->state}, rules::Reach::kRead);
    }
  }

  NanCatcher& catcher_;
  Context& context_;
  intercept::Call& call_;
  const Operator& op_;
  Outcome& outcome_;
  ScanLog::Event event_;
  Label named_;
  c10::SmallVector<Operand, 4> operands_;
  c10::SmallVector<c10::IValue, 8> arguments_;  // for a reproducer
  at::Device device_ = at::kCPU;
  std::uint64_t first_node_ = 0;
  std::optional<Skip> unread_result_;
  bool is_in_backward_ = false;
  bool is_on_device_ = false;
  bool has_parameter_ = false;  // or anything else that requires a gradient
  bool has_constant_ = false;   // that is not finite
  bool has_unread_input_ = false;
  bool is_view_ = false;
  bool is_delivery_ = false;
};

void NanCatcher::scan(intercept::Call& call, c10::function_ref<void()> proceed, Outcome& outcome) {
  const std::string& name = *call.op().name;
  CallScan scan(*this, call, outcome);
  std::optional<Update> update;
  const bool has_begun = attempt(outcome, name, [&] { update = scan.begin(); });
  if (update && context_.options.stop_on_nan &&
      attempt(outcome, name, [&] { before_update(update == Update::kOfWeights); }))
    stop_if_caught();
  proceed();
  if (!has_begun || !attempt(outcome, name, [&] { scan.end(); })) lose_track();
}

}  // namespace freebench::handlers
