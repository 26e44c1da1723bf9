#include "perturb/shadow/shadow.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "common/lock.h"
#include "compare/checksums.h"
#include "compare/device/traits.h"
#include "intercept/graph.h"
#include "intercept/internal_ops_guard.h"
#include "intercept/references.h"
#include "intercept/traverse.h"

namespace freebench::perturb {
namespace {

using intercept::Call;
using intercept::for_each_operand;

const std::string kChecksums = "the checksums";
const std::string kGivingWay = "making room for the program";

/// Such a call computes no values, so the twins miss none.
bool is_on_meta(const intercept::Replay& replay) {
  const auto is_meta = [](const c10::IValue& each) { return each.isDevice() && each.toDevice().is_meta(); };
  return std::ranges::any_of(replay.operands(), &at::Tensor::is_meta, &intercept::Operand::tensor) ||
         std::ranges::any_of(replay.arguments(), is_meta);
}

/// That is how copy.deepcopy copies a tensor.
bool copies_storage(const intercept::Replay& replay) {
  const auto is_storage = [](const intercept::Operand& each) {
    return each.tensor.scalar_type() == at::kByte && each.tensor.is_contiguous() &&
           each.tensor.nbytes() == each.tensor.storage().nbytes();
  };
  const auto operands = replay.operands();
  return replay.op().is(Family::kOverwrites) && operands.size() == 2 &&
         std::ranges::all_of(operands, is_storage) &&
         operands[0].tensor.numel() == operands[1].tensor.numel();
}

}  // namespace

Shadow::Shadow(const Context& given)
    : context(given),
      memory(given.options.twin_memory.bytes, given.queue),
      twins(given.queue, given.substitutes),
      tenant_(add_tenant(memory.host, std::bind_front(&Shadow::give_way_on_host, this))) {
  if (given.options.twin_dtype != "auto" || given.options.trace)
    dtype_ = given.options.twin_dtype == "float32" ? at::kFloat : at::kDouble;
  twins.on_checksum = [this](Twin& twin, const compare::Lazy<bool>& is_stale) {
    if (!is_stale.is_ready()) observer->may_be_stale(twin, is_stale);
    context.queue.then(kChecksums, [this, is_stale, place = place_] {
      if (*is_stale) after_hidden_writes_.insert(place);
    });
  };
}

Shadow::~Shadow() {
  const auto lock = lock_unblocking_host(tenant_->mutex, context.host);
  tenant_->give_way = nullptr;
}

at::ScalarType Shadow::wider(at::Device device, at::ScalarType dtype) const {
  // float64 is up to 64 times slower than float32 on a GPU, and 16 bits gain little from it.
  const bool is_enough = dtype_ ? dtype_ == at::kFloat : c10::isReducedFloatingType(dtype);
  return is_enough ? at::kFloat : compare::widest_dtype(device);
}

void Shadow::turn_to(const Place* place) {
  place_ = place;
  twins.may_wait = !after_hidden_writes_.empty() && after_hidden_writes_.contains(place);
}

void Shadow::exclusively(c10::function_ref<void()> work) {
  const auto lock = lock_unblocking_host(mutex_, context.host);
  const intercept::InternalOpsGuard internal;
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const Memory::Scope own(memory);
  try {
    work();
  } catch (const NoRoomOnDisk& error) {
    observer->dropped(twins.drop_all());
    memory.host->trim();
    if (!std::exchange(has_warned_of_disk_, true))
      context.warn(c10::str(
          "twins that do not fit in memory could not go to a temporary file (", error.what(),
          "), so a part of the step is not checked. Set TMPDIR to a folder with room, or raise twin_memory"));
    throw Skipped{Skip::kMemoryLimit};
  } catch (const std::exception& error) {
    if (intercept::is_out_of_memory(error)) observer->dropped(twins.drop_all());
    throw;
  }
}

void Shadow::give_way_on_host(Need need, std::int64_t bytes) {
  attempt(context.counter, kGivingWay, [&] {
    exclusively([&] {
      twins.drop_if([](const Twin& /*twin*/) { return false; });
      if (need == Need::kLastChance) observer->dropped(twins.drop_all());
      if (need != Need::kAhead) memory.host->page_out_all();
      memory.host->adapt(bytes);
    });
  });
}

void Shadow::leave_room_for(std::int64_t bytes) {
  exclusively([&] {
    if (memory.is_short_of(bytes)) memory.leave_devices();
  });
}

void Shadow::give_way_on_device(Need need) {
  exclusively([&] {
    twins.drop_if([](const Twin& /*twin*/) { return false; });
    if (need == Need::kLastChance) {
      observer->dropped(twins.drop_all());
      samples.clear();
    }
    memory.leave_devices();
    context.queue.release_memory();
  });
}

void Shadow::follow_byte_copy(const CheckedCall& checked) {
  const intercept::Replay& replay = *checked.replay;
  if (!copies_storage(replay)) return;
  const at::Tensor& bytes = replay.operands()[1].tensor;
  const Twin* known = twins.peek(bytes);
  if (known == nullptr || !c10::isFloatingType(known->real_dtype)) return;
  const TwinRef source = twins.find(compare::flat_view(bytes.storage(), known->real_dtype));
  if (!source) return;
  const at::Tensor flat = compare::flat_view(replay.operands()[0].tensor.storage(), source->real_dtype);
  const TwinRef target =
      twins.put(flat, source->values.get(), source->values.scalar_type(), /*may_adopt=*/false);
  target->lineage = {.role = source->lineage.role};
  twins.seal(*target, flat);
  observer->copied(checked, source, target);
}

void Shadow::follow_packing(const CheckedCall& checked) {
  if (copies_storage(*checked.replay)) return;
  for (const intercept::Operand& operand : checked.replay->operands()) {
    const at::Tensor& real = operand.tensor;
    const Twin* twin = twins.peek(real);
    const bool has_other_dtype = twin != nullptr && twin->real_dtype != real.scalar_type();
    if (has_other_dtype && twin->lineage.role >= Lineage::Role::kScaled && operand.is_input()) {
      const bool can_follow =
          !context.queue.defers() && !twin->is_quantized() && c10::isFloatingType(twin->real_dtype);
      const TwinRef held =
          can_follow ? twins.find(compare::flat_view(real.storage(), twin->real_dtype)) : nullptr;
      held ? packed_values.add(held, real, checked, memory.limit(real.device()) / 4)
           : observer->on_gap(Gap::kLevelsLost);
    } else if (has_other_dtype && c10::isFloatingType(twin->real_dtype) &&
               twin->lineage.role == Lineage::Role::kData && !operand.is_written()) {
      observer->on_gap(Gap::kReinterpreted);
    }
    if (twin != nullptr || packed_values.empty() || operand.required_grad || operand.is_written() ||
        !intercept::is_floating(real) || real.itemsize() == 1)
      continue;
    if (const std::optional<PackedValues::Match> match = packed_values.find(real)) {
      const at::Tensor& flat = match->step.tensors.after;
      const TwinRef made =
          twins.put(flat, match->source->values.on(flat.device()), wider(real.device(), real.scalar_type()),
                    /*may_adopt=*/false);
      made->lineage.role = Lineage::Role::kLevels;
      twins.seal(*made, flat);
      observer->unpacked(*made, *match);
    }
  }
}

std::optional<Skip> Shadow::ignores(const Operator& op) {
  const bool touches_twins = op.skip == Skip::kSideEffects || op.skip == Skip::kCollective || op.writes ||
                             op.is(Family::kComputedFactory) || op.is(Family::kUniforms) ||
                             op.is(Family::kSamples) || op.is(Family::kReads) || op.is(Family::kMagnitudes) ||
                             op.is(Family::kLiftsLiteral);
  return touches_twins ? std::nullopt : op.skip;
}

bool Shadow::looks_within(const Call& call) {
  if (call.keys().has(c10::DispatchKey::Python) || (call.op().composite && call.op().reference->is_set()))
    return false;
  return call.decomposes() || call.keys().has_any(c10::autocast_dispatch_keyset);
}

bool Shadow::updates_chosen_weight(const Call& call) {
  bool found = false;
  exclusively([&] {
    for_each_operand(call, [&](const Argument& argument, const at::Tensor& each) {
      found = found || (argument.use != Argument::Use::kRead && owners.contains(intercept::storage_of(each)));
    });
  });
  return found;
}

void Shadow::on_call(const Call& call) {
  if (const std::optional<std::size_t> found = call.op().found_inf;
      found && call.values()[*found].isTensor() && call.values()[*found - 1].isTensor()) {
    scaler_has_checked_ = true;
    exclusively([&] {
      observer->scaler_checked(
          call.values()[*found].toTensor().gt(0).logical_and(call.values()[*found - 1].toTensor().gt(1)));
    });
  }
  // A collective that is no transfer itself sends copies, which have no twins.
  const bool sends = (call.op().skip == Skip::kCollective || call.op().is(Family::kOnlySends)) &&
                     !call.op().is(Family::kTransfers) && !context.options.trace;
  if (call.op().is(Family::kLiftsLiteral))
    exclusively([&] { observer->is_given(call.values()[0].toTensor()); });
  const bool takes_size = call.op().is(Family::kMagnitudes) && !call.op().is(Family::kAbsolutes);
  const bool measures = takes_size || call.op().is(Family::kSums) || call.op().is(Family::kRanges) ||
                        call.op().is(Family::kCompares);
  if (!sends && !measures && !call.op().is(Family::kReads)) return;
  exclusively([&] {
    for_each_operand(call, [&](const Argument& argument, const at::Tensor& each) {
      if (sends)
        return argument.use != Argument::Use::kRead && call.op().is(Family::kOnlySends) ? void() : send(each);
      Twin* twin = twins.peek(each);
      if (!measures) return observer->is_read(each, twin);
      if (twin != nullptr) observer->is_measured(*twin, /*if_magnitude=*/!takes_size);
    });
  });
}

void Shadow::is_written(const at::Tensor& tensor, bool is_sampled) {
  empty_tensors.is_written(tensor);
  std::erase(unwritten_weights, intercept::storage_of(tensor));
  if (!is_sampled) samples.forget(tensor);
}

void Shadow::bypass(const Argument& argument, const at::Tensor& tensor, bool escapes) {
  if (argument.use != Argument::Use::kRead) is_written(tensor);
  Twin* twin = twins.peek(tensor);
  if (twin == nullptr) return;
  if (escapes && argument.use != Argument::Use::kOut) observer->escapes(*twin);
  if (argument.use != Argument::Use::kRead) twins.drop(tensor);
}

std::function<void()> Shadow::after_factory(const Call& call) {
  if (call.op().is(Family::kUniforms) && !call.op().writes) {
    return [this, &call] {
      const at::Tensor& drawn = call.values()[0].toTensor();
      if (drawn.itemsize() == 2 && !intercept::skip_reason(drawn))
        exclusively([&] { last_uniform = drawn.storage().getWeakStorageImpl(); });
    };
  }
  // backward() makes the gradient of its root in the image of that.
  if (call.op().skip == Skip::kFactory && !call.values().empty() && call.values()[0].isTensor()) {
    const at::Tensor& like = call.values()[0].toTensor();
    if (like.defined() && like.requires_grad() && !intercept::skip_reason(like) && like.numel() == 1)
      exclusively([&] {
        if (Twin* twin = twins.peek(like)) observer->is_root(*twin);
      });
  }
  const bool is_uninitialised = call.op().is(Family::kUninitialised);
  if ((is_uninitialised || call.op().skip == Skip::kFactory) && !call.op().writes &&
      (is_uninitialised || !context.queue.defers()) && !context.substitutes) {
    return [this, &call, is_uninitialised] {
      if (!call.values()[0].isTensor()) return;
      const at::Tensor& made = call.values()[0].toTensor();
      if (made.is_floating_point() && !intercept::skip_reason(made) && made.numel() > 0)
        exclusively([&] { empty_tensors.add(made, is_uninitialised, /*may_wait=*/!context.queue.defers()); });
    };
  }
  return nullptr;
}

std::function<void()> Shadow::on_skipped(const Call& call, Skip reason) {
  if (std::function<void()> afterwards = after_factory(call)) return afterwards;
  if (call.op().is(Family::kScalerChecks) && !call.has_subclass()) return after_unscaling(call);
  if (call.op().is(Family::kSamples)) {
    // The positions mean something only in the program's own order, as that of a sort for top-p.
    const std::int64_t count = call.values()[0].toTensor().numel();
    exclusively([&] {
      twins.drop_if(
          [&](const Twin& twin) { return twin.real_dtype == at::kLong && twin.values.numel() == count; });
    });
  }
  const bool escapes = reason == Skip::kFiltered || reason == Skip::kBudget || reason == Skip::kSideEffects;
  if (!escapes && (!call.op().writes || reason == Skip::kView)) return nullptr;
  exclusively([&] {
    for_each_operand(
        call, [&](const Argument& argument, const at::Tensor& each) { bypass(argument, each, escapes); });
    if (escapes) observer->on_gap(Gap::kUnchecked);
    if (call.op().is(Family::kScalerUpdates)) observer->scaler_updated();
  });
  return nullptr;
}

void Shadow::on_rerun_failed(const intercept::Replay& replay) {
  exclusively([&] {
    for (std::size_t i = 0; i < replay.operands().size(); ++i)
      bypass(*replay.operands()[i].argument, replay.whole(i), /*escapes=*/true);
    if (replay.skip_reason() != Skip::kAsynchronous && !is_on_meta(replay)) observer->on_gap(Gap::kUnchecked);
  });
}

void Shadow::forget(std::span<const at::Tensor> tensors) {
  exclusively([&] {
    for (const at::Tensor& tensor : tensors) {
      twins.drop(tensor);
      samples.forget(tensor);
    }
  });
}

void Shadow::end_step(c10::function_ref<void()> judge) {
  context.queue.join_streams();
  if (in_backward_.exchange(false) || !sent_gradients_.empty()) end_backward();
  if (packed_values.has_lost_some()) observer->on_gap(Gap::kLevelsLost);
  packed_values.clear();
  judge();
  owners.clear();
  is_between_passes_ = false;
  unwritten_weights.clear();
  empty_tensors.clear();
  context.substitutes ? twins.tidy() : twins.start_afresh();
  memory.end_step(/*is_last_for_now=*/!context.options.steps.empty() || context.options.budget.value > 0);
}

at::Tensor Shadow::wide_value(const at::Tensor& tensor, at::Device device) {
  at::Tensor value;
  exclusively([&] {
    twins.may_wait = true;
    const at::Tensor plain = intercept::plain_values(tensor);
    const TwinRef twin = intercept::skip_reason(plain) ? nullptr : twins.find(plain);
    const at::Tensor wide = twin ? intercept::Appearance(tensor).given_to(twin->view_for(plain)) : tensor;
    const PoolGuard for_program(nullptr);
    value = wide.to(device, wide.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
  });
  return value;
}

}  // namespace freebench::perturb
