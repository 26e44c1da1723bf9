#include "intercept/replay.h"

#include <c10/core/GradMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <string_view>

#include "common/attempt.h"
#include "intercept/autocast.h"
#include "intercept/blocked_product.h"
#include "intercept/internal_ops_guard.h"
#include "intercept/misreads.h"
#include "intercept/references.h"
#include "intercept/tensors.h"
#include "intercept/tf32.h"
#include "intercept/traverse.h"

namespace freebench::intercept {
namespace {

bool is_declared_write(const Operand& operand) {
  return operand.is_written() && operand.argument->use != Argument::Use::kHiddenWrite;
}

bool is_transformed() {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kModes({Key::FuncTorchDynamicLayerFrontMode, Key::Tracer, Key::VmapMode,
                                        Key::Functionalize, Key::PreDispatch, Key::PythonDispatcher});
  return c10::impl::tls_local_dispatch_key_set().included_.has_any(kModes);
}

at::Tensor fixed_operand(const at::Tensor& own, const Argument& argument, bool on_cpu) {
  const at::Tensor there = on_cpu ? own.cpu() : own;
  return argument.use == Argument::Use::kRead ? there : there.clone();
}

bool is_missing_kernel(const std::exception& error) {
  const auto* torchs = dynamic_cast<const c10::Error*>(&error);
  const std::string_view message = torchs != nullptr ? std::string_view(torchs->msg()) : "";
  return dynamic_cast<const c10::NotImplementedError*>(&error) != nullptr ||
         message.find("not implemented for") != std::string_view::npos;
}

}  // namespace

void widen(const Argument& argument, bool is_factory, bool was_double, at::ScalarType dtype,
           c10::IValue& value) {
  if (argument.is_default_eps && value.isNone() && !was_double) value = 2 * kFloat32.roundoff;
  if (argument.is_off_when_wide) value = false;
  if (!argument.is_dtype) return;
  const bool is_narrower = value.isInt() && c10::isFloatingType(value.toScalarType()) &&
                           c10::elementSize(value.toScalarType()) < c10::elementSize(dtype);
  if (is_narrower || (is_factory && value.isNone())) value = dtype;
  if (value.isInt() && c10::isComplexType(value.toScalarType()))
    value = c10::promoteTypes(value.toScalarType(), dtype);
}

void complete_results(const Operator& op, std::vector<c10::IValue>& results) {
  const std::vector<c10::Argument>& returns = op.schema->returns();
  if (results.size() > returns.size())
    throw std::invalid_argument(
        c10::str("its reference gave ", results.size(), " results, and it has ", returns.size()));
  while (results.size() < returns.size())
    results.push_back(returns[results.size()].type()->kind() == c10::TypeKind::TensorType
                          ? c10::IValue(at::Tensor())
                          : c10::IValue(0));
}

std::optional<Skip> Replay::refuses(const at::Tensor& tensor) const {
  const std::optional<Skip> reason = intercept::skip_reason(tensor);
  const bool is_packed = tensor.scalar_type() == at::kFloat4_e2m1fn_x2;  // only a reference can unpack it
  if (reason == Skip::kComplex)
    return takes_ == Takes::kNothing || op_->is(Family::kArbitraryPhase) ? reason : std::nullopt;
  return reason == Skip::kFloat8 && takes_ == Takes::kComplexAndFloat8 &&
                 (!is_packed || op_->reference->is_set())
             ? std::nullopt
             : reason;
}

void Replay::take(const Argument& argument, const at::Tensor& tensor) {
  if (!skip_reason_) skip_reason_ = refuses(tensor);
  if (!skip_reason_ && !tensor.is_cpu()) device_ = tensor.device();
  Operand& operand = operands_.emplace_back(
      Operand{.tensor = tensor,
              .argument = &argument,
              .required_grad = tensor.requires_grad(),
              .is_leaf = tensor.is_view() ? tensor._base().is_leaf() : tensor.is_leaf()});
  if (skip_reason_ || (takes_ == Takes::kNothing && !argument.is_packed)) return;
  operand.appearance = Appearance(tensor, argument.is_packed);
  if (operand.appearance.is_plain()) return;
  is_plain_ = false;
  const InternalOpsGuard internal;
  operand.tensor = operand.appearance.removed_from(tensor.tensor_data());
}

Replay::Replay(const Call& call, Takes takes) : op_(&call.op()), takes_(takes) {
  if (is_transformed()) skip_reason_ = Skip::kTransformed;
  arguments_.reserve(op_->arguments.size());
  for (const c10::IValue& value : call.values()) {
    const Argument* argument = &op_->arguments[arguments_.size()];
    if (value.isDevice() && device_.is_cpu() && !value.toDevice().is_meta()) device_ = value.toDevice();
    const auto take_out = [&](const at::Tensor& tensor) {
      take(*argument, tensor);
      return placeholder();
    };
    arguments_.push_back(argument->holds_tensors && !argument->is_fixed ? map_tensors(value, take_out)
                                                                        : value);
  }
  if (!skip_reason_ && call.arrives_later()) skip_reason_ = Skip::kAsynchronous;
  if (skip_reason_) return;
  if (op_->is(Family::kPrivateDropout) && op_->dropout_rate && !device_.is_cpu() &&
      arguments_[*op_->dropout_rate].toDouble() > 0) {
    skip_reason_ = Skip::kSideEffects;
  }
  autocast_ = autocast_dtype(device_.type());
  recorded_graph_ = c10::GradMode::is_enabled() && std::ranges::any_of(operands_, &Operand::required_grad);
  note_precision();
  if (call.opaque() != nullptr) hidden_precision_ = call.opaque()->lowered;
  if (op_->is(Family::kCompiledResult)) forbid_repeat(Skip::kNoKernel);
}

void Replay::note_precision() {
  if (!device_.is_cpu() && !device_.has_index())
    device_ = c10::impl::VirtualGuardImpl(device_.type()).getDevice();
  was_double_ = !operands_.empty() && operands_[0].tensor.scalar_type() == at::kDouble;
  was_integer_ = !operands_.empty() && !operands_[0].tensor.is_floating_point();
  if (op_->custom && autocast_)
    hidden_precision_ = *autocast_ == at::kHalf       ? &kFloat16
                        : *autocast_ == at::kBFloat16 ? &kBFloat16
                                                      : nullptr;
  const auto is_float32 = [](const Operand& each) { return each.tensor.scalar_type() == at::kFloat; };
  if (allows_tf32(*op_, device_) && std::ranges::any_of(operands_, is_float32))
    hidden_precision_ = &kTFloat32;
  // Tensor cores keep fewer bits than float32's in the sums of a float8 product.
  if (op_->is(Family::kProducts) && !device_.is_cpu() && c10::isFloat8Type(operands_[0].tensor.scalar_type()))
    hidden_precision_ = &kBFloat16;
}

/// A copy to the host that the program will wait for by itself.
bool Replay::is_transfer() const {
  if (device_.is_cpu() || !op_->non_blocking || operands_.empty()) return false;
  const at::Tensor& source = operands_.back().tensor;
  at::Device device = operands_[0].tensor.device();
  at::ScalarType dtype = operands_[0].tensor.scalar_type();
  for (std::size_t i = 0; i < arguments_.size(); ++i) {
    if (arguments_[i].isDevice()) device = arguments_[i].toDevice();
    if (op_->arguments[i].is_dtype && arguments_[i].isInt()) dtype = arguments_[i].toScalarType();
  }
  return device != source.device() && dtype == source.scalar_type();
}

void Replay::keep_only_rows(c10::function_ref<bool(const at::Tensor&)> may_renumber) {
  if (!op_->lookup || operands_.size() < 2 || !is_plain_ ||
      std::ranges::any_of(op_->arguments,
                          [](const Argument& each) { return each.use == Argument::Use::kOut; }))
    return;
  const auto [table, indices] = *op_->lookup;
  if (operands_[0].argument != &op_->arguments[table] || operands_[1].argument != &op_->arguments[indices])
    return;
  std::int64_t dim = 0;
  for (std::size_t i = 0; i < arguments_.size(); ++i) {
    const std::string& name = op_->arguments[i].name;
    if (name == "dim" && !arguments_[i].isInt()) return;
    if (name == "dim") dim = arguments_[i].toInt();
    // A bag that leaves out one row, or tells which row won, depends on the rows' numbers.
    const bool is_bag = op_->returns_argument.size() > 1;
    if (is_bag && ((name == "padding_idx" && arguments_[i].toInt() >= 0) ||
                   (name == "mode" && arguments_[i].toInt() == 2)))
      return;
  }
  if (arguments_[indices].isList()) {  // one entry for each dimension
    for (const auto list = arguments_[indices].toListRef();
         !list[dim].isTensor() || !list[dim].toTensor().defined();)
      ++dim;
  }
  if (!may_renumber(operands_[1].tensor)) return;
  if (std::optional<Rows> named = Rows::named_by(operands_[1].tensor, operands_[0].tensor, dim)) {
    rows_ = std::make_shared<const Rows>(std::move(*named));
    operands_[0].tensor = rows_->read(rows_->table);
  }
}

void Replay::prepare(bool keep_operands) {
  const bool is_without_dropout = op_->dropout_rate && !op_->custom &&
                                  arguments_[*op_->dropout_rate].isDouble() &&
                                  arguments_[*op_->dropout_rate].toDouble() == 0;
  if (op_->draws && !is_without_dropout)
    before_ = GeneratorStates(device_, /*with_cpu=*/op_->custom || op_->is(Family::kOpaque), arguments_);
  if (!op_->writes) return;
  c10::SmallVector<const c10::StorageImpl*, 4> storages;
  for (const Operand& operand : operands_) {
    if (is_declared_write(operand)) written_.push_back(operand.tensor);
    if (operand.is_written()) storages.push_back(storage_of(operand.tensor));
  }
  if (!keep_operands) return;
  std::ranges::sort(storages);
  for (Operand& operand : operands_) {
    if (std::ranges::binary_search(storages, storage_of(operand.tensor)))
      operand.tensor = copy_of(operand.tensor);
  }
}

void Replay::release_tensors() {
  for (Operand& operand : operands_) operand.tensor = at::Tensor();
  written_.clear();
  rows_.reset();
  for (std::size_t i = 0; i < arguments_.size(); ++i) {
    if (op_->arguments[i].is_fixed)
      arguments_[i] = map_tensors(arguments_[i], [](const at::Tensor& each) { return each.clone(); });
  }
  if (op_->is(Family::kCompiledResult))
    arguments_.back() = c10::IValue();  // its code holds the region's values
}

bool Replay::is_new(const at::Tensor& result) const {
  return result.defined() && !std::ranges::binary_search(storages_, storage_of(result));
}

void Replay::append_made(std::span<const c10::IValue> returned, std::vector<at::Tensor>& results) const {
  for (std::size_t i = 0; i < returned.size(); ++i) {
    if (op_->returns_argument[i]) continue;
    // A result that was not asked for is undefined. It keeps its position, as another dtype's kernel may
    // define it.
    if (returned[i].isNone() || (returned[i].isTensor() && !returned[i].toTensor().defined()))
      results.emplace_back();
    for_each_tensor(returned[i], [&](const at::Tensor& tensor) { results.push_back(tensor); });
  }
}

std::vector<at::Tensor> Replay::finish(const Call& call) {
  after_ = before_.now();
  for (const Operand& operand : operands_) storages_.push_back(storage_of(operand.tensor));
  std::ranges::sort(storages_);

  std::vector<at::Tensor> results = std::move(written_);
  if (rows_ && op_->writes) results.front() = rows_->read(rows_->table);
  append_made(call.values(), results);
  for (at::Tensor& result : results) {
    if (!skip_reason_ && result.defined()) skip_reason_ = refuses(result);
    if (skip_reason_ || !result.defined() || !result.is_complex()) continue;
    result = plain_values(result.tensor_data());
    is_plain_ = false;
  }
  return results;
}

std::vector<c10::IValue> Replay::stack_for(std::span<const at::Tensor> tensors,
                                           const Variation& variation) const {
  // Composites choose their kernels by what requires a gradient, so a faithful repeat needs the same flags.
  const bool mirrors_grad = recorded_graph_ && op_->composite && !variation.with_graph && !variation.widen_to;
  // Quantised integers have floating twins, which a sum must not truncate.
  const bool has_levels = was_integer_ && tensors[0].is_floating_point();
  const bool on_cpu = variation.on_cpu || (variation.widen_to && block_bytes_);
  std::vector<c10::IValue> stack;
  stack.reserve(arguments_.size());
  std::size_t next = 0;
  for (const c10::IValue& argument : arguments_) {
    const auto fill = [&](const at::Tensor& /*placeholder*/) {
      const Operand& operand = operands_[next];
      const at::Tensor& tensor = tensors[next++];
      const bool lost_flag =
          mirrors_grad && operand.required_grad && !operand.is_written() && !tensor.requires_grad();
      if (operand.argument->is_probability && !tensor.is_same(operand.tensor)) {
        const c10::AutoGradMode recording(variation.with_graph);
        return tensor.nan_to_num().clamp(0, 1);
      }
      return lost_flag ? tensor.tensor_data().set_requires_grad(true) : tensor;
    };
    const Argument& described = op_->arguments[stack.size()];
    const auto keep = [&](const at::Tensor& own) { return fixed_operand(own, described, on_cpu); };
    c10::IValue value = described.is_fixed        ? map_tensors(argument, keep)
                        : described.holds_tensors ? map_tensors(argument, fill)
                                                  : argument;
    if (variation.widen_to) {
      widen(described, op_->is(Family::kComputedFactory) && is_plain_, was_double_, *variation.widen_to,
            value);
      if (described.is_dtype && value.isInt() && has_levels) value = *variation.widen_to;
    }
    if (on_cpu && value.isDevice()) value = at::Device(at::kCPU);
    stack.push_back(std::move(value));
  }
  return stack;
}

void Replay::invoke_kernel(std::vector<c10::IValue>& stack, const Variation& variation) const {
  const bool is_wide = variation.widen_to && op_->overload.empty() && is_plain_;
  if (is_wide && block_bytes_ && op_->is(Family::kPlainProducts)) {
    stack = {product_in_blocks(stack, device_, *block_bytes_)};
  } else if (is_wide && !block_bytes_ && !variation.with_graph && !variation.on_cpu &&
             variation.widen_to == at::kFloat) {
    invoke_without_tf32(*op_, device_, stack);
  } else {
    op_->invoke(stack);
  }
}

void Replay::invoke(std::vector<c10::IValue>& stack, const Variation& variation) const {
  const std::shared_ptr<const Reference> reference = variation.widen_to ? op_->reference->get() : nullptr;
  if (op_->is(Family::kOpaque) && variation.with_graph && !op_->is(Family::kCompiledResult))
    throw Skipped{Skip::kNoDerivative};
  if (op_->is(Family::kOpaque) && variation.widen_to) stack.emplace_back(*variation.widen_to);
  if (!reference && no_repeat_) throw Skipped{*no_repeat_};
  if (!reference && variation.widen_to && op_->is(Family::kNeverWide) && !device_.is_cpu())
    throw Skipped{Skip::kNoKernel};
  std::optional<at::NoTF32Guard> exact;
  if (variation.widen_to) exact.emplace();
  try {
    if (!reference) return invoke_kernel(stack, variation);
    stack = (*reference)({*op_->schema, stack, variation.results});
  } catch (const std::exception& error) {
    if (interrupt::keep(error)) throw Skipped{Skip::kInterrupted};
    if (reference || is_out_of_memory(error)) throw;
    const bool may_refuse = variation.widen_to && (op_->custom || op_->is(Family::kFewDtypes));
    if (may_refuse || is_missing_kernel(error)) throw Skipped{Skip::kNoKernel};
    if (dynamic_cast<const c10::LinAlgError*>(&error) != nullptr) throw Skipped{Skip::kOutsideDomain};
    throw;
  }
  complete_results(*op_, stack);
}

std::vector<at::Tensor> Replay::run(std::span<const at::Tensor> tensors, const Variation& variation) const {
  const bool may_misread = op_->custom && variation.widen_to && !op_->reference->is_set();
  if (may_misread) require_no_misreads(*this, variation.widen_to.value_or(at::kDouble));
  std::vector<at::Tensor> results = run_plainly(tensors, variation);
  if (may_misread && !variation.results.empty() && !results.empty())
    look_for_misreads(*this, variation.results[0], results[0], variation.widen_to.value_or(at::kDouble));
  return results;
}

std::vector<at::Tensor> Replay::run_plainly(std::span<const at::Tensor> tensors,
                                            const Variation& variation) const {
  if (pass_through && pass_through->is_on && variation.widen_to) {
    const c10::AutoGradMode recording(variation.with_graph);
    std::vector<at::Tensor> results(pass_through->results);
    const at::Tensor& source = tensors[pass_through->operand];
    results[pass_through->result] =
        (op_->is(Family::kOverwrites) ? source.expand_as(tensors[0]) : source)
            .to(op_->is(Family::kOverwrites) ? tensors[0].device() : source.device(), *variation.widen_to,
                /*non_blocking=*/false, /*copy=*/true);
    return results;
  }
  // An accelerator's kernels spread their draws over the elements in a way that depends on the dtype.
  if (!device_.is_cpu() && !op_->is(Family::kOpaque) && (variation.widen_to || variation.on_cpu) &&
      before_ != after_) {
    throw Skipped{Skip::kOtherDraws};
  }
  std::vector<at::Tensor> as_given;
  for (std::size_t i = 0; !is_plain_ && i < operands_.size(); ++i) {
    const c10::AutoGradMode recording(variation.with_graph);
    as_given.push_back(operands_[i].appearance.given_to(tensors[i]));
  }
  if (!is_plain_) tensors = as_given;
  std::vector<c10::IValue> stack = stack_for(tensors, variation);
  {
    std::optional<PrivateDrawsGuard> draws;
    if (may_draw()) draws.emplace(before_, /*from_states=*/true);
    std::optional<AutocastGuard> autocast;
    if (autocast_ && !variation.widen_to) autocast.emplace(device_.type(), *autocast_);
    const c10::AutoGradMode grad_mode(variation.with_graph ||
                                      (recorded_graph_ && op_->composite && !variation.widen_to));
    invoke(stack, variation);
    // Or another thread drew during the real call, which then had other numbers.
    if (draws && !draws->agrees_with(after_)) throw Skipped{Skip::kOtherDraws};
  }
  std::vector<at::Tensor> results;
  for (std::size_t i = 0; i < operands_.size(); ++i) {
    if (is_declared_write(operands_[i])) results.push_back(tensors[i]);
  }
  append_made(stack, results);
  if (!is_plain_) {
    const c10::AutoGradMode recording(variation.with_graph);
    std::ranges::transform(results, results.begin(), plain_values);
  }
  return results;
}

}  // namespace freebench::intercept
