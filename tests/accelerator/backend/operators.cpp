#include "tests/accelerator/backend/operators.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/DeviceGuard.h>
#include <fnmatch.h>
#include <torch/library.h>

#include "tests/accelerator/backend/runtime.h"

namespace simulated {
namespace {

constexpr c10::DispatchKeySet kOnCpu(c10::DispatchKey::CPU);

bool is_named(const c10::OperatorHandle& op, const char* glob) {
  return fnmatch(glob, op.schema().name().c_str(), FNM_EXTMATCH) == 0;
}

void require_dtype(c10::Device device, at::ScalarType dtype) {
  TORCH_CHECK_TYPE(device.index() != kWithoutFloat64 || dtype != at::kDouble, "this device has no float64");
}

at::Tensor with_layout_of(const at::Tensor& model, c10::Storage storage, c10::DispatchKey key) {
  at::Tensor made =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), model.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  made._set_neg(model.is_neg());
  made._set_conj(model.is_conj());
  return made;
}

c10::IValue each_tensor(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(each_tensor(item, change));
  return list;
}

/// A kernel may have resized what it wrote.
void take_back(const at::Tensor& tensor, const at::Tensor& view) {
  if (Block& block = block_of(tensor.storage()); view.storage().data() != tensor.storage().data() ||
                                                 std::cmp_not_equal(view.storage().nbytes(), block.bytes)) {
    tensor.storage().set_data_ptr_noswap(adopt(view.storage(), tensor.device()));
    tensor.storage().set_nbytes(view.storage().nbytes());
  }
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides(), view.storage_offset());
}

void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  run_on_host(op, stack, [&] {
    apply_quirks(op.schema(), std::span(*stack).last(op.schema().arguments().size()));
    try {
      op.redispatchBoxed(kOnCpu, stack);
    } catch (const c10::Error& error) {
      if (fnmatch("*@(between 0 and 1|out of bounds|index out of range)*", error.msg().c_str(),
                  FNM_EXTMATCH) == 0)
        count("failed_assertions");
      throw;
    }
  });
}

/// These change only a tensor's description.
void describe(const c10::OperatorHandle& op, torch::jit::Stack* stack) { op.redispatchBoxed(kOnCpu, stack); }

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::DeviceGuard current(device.value_or(kType));
  require_dtype(current.current_device(), c10::dtype_or_default(dtype));
  return at::detail::empty_strided_generic(sizes, strides, allocator(), c10::DispatchKeySet(kKey),
                                           c10::dtype_or_default(dtype));
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> layout, std::optional<at::Device> device,
                 std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  const at::Tensor model = at::detail::empty_meta(sizes, dtype, layout, at::kMeta, pinned, format);
  return empty_strided(sizes, model.strides(), dtype, layout, device, pinned);
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  launch({from}, {to});
  if (to.is_cpu() && non_blocking && number("capturing") == 0) {
    const std::scoped_lock lock(runtime().mutex);
    runtime().copies_to_host.emplace_back([to = to.tensor_data(), values = host_view(from).clone()] {
      const at::AutoDispatchBelowADInplaceOrView unversioned;
      const c10::impl::ExcludeDispatchKeyGuard unseen(c10::DispatchKey::DeferredInit);
      to.copy_(values);
    });
    host_view(to).fill_(to.is_floating_point() ? 12345 : 1);
    return to;
  }
  host_view(to).copy_(host_view(from));
  if (!non_blocking && (to.is_cpu() || (from.is_cpu() && from.dim() > 0))) wait();
  return to;
}

void record_stream(at::Tensor& tensor, c10::Stream stream) {
  block_of(tensor.storage()).recorded.insert(stream.id());
}

// Their fallbacks would resolve the source by a copy, without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}
TORCH_LIBRARY_IMPL(aten, Negative, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("record_stream", record_stream);
  // Wherever the CPU has a kernel, and not a composition of others, so has this backend.
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op ||
        !is_named(*op, "aten::!(empty|empty_strided|native_dropout|_fused_sdp_choice|_efficientzerotensor)"))
      continue;
    if (!op->hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
        !is_named(*op, "aten::@(_foreach_*|convolution?(_backward))"))
      continue;
    const auto is_view = [](const c10::Argument& each) {
      return each.alias_info() != nullptr && !each.alias_info()->isWrite();
    };
    const bool only_describes =
        std::ranges::any_of(op->schema().returns(), is_view) || is_named(*op, "aten::@(set_|is_set_to)");
    library.impl(c10::toString(name).c_str(), only_describes
                                                  ? torch::CppFunction::makeFromBoxedFunction<&describe>()
                                                  : torch::CppFunction::makeFromBoxedFunction<&fallback>());
  }
}

}  // namespace

at::Tensor host_view(const at::Tensor& tensor) {
  return tensor.is_cpu() ? tensor
                         : with_layout_of(tensor, block_of(tensor.storage()).host, c10::DispatchKey::CPU);
}

static void require_one_device(const c10::OperatorHandle& op, const c10::Argument& argument,
                               const at::Tensor& tensor) {
  TORCH_CHECK(
      !tensor.is_cpu() || tensor.dim() == 0 || !tensor.is_floating_point() || argument.name() == "scalars",
      op.schema().name(), " expected all tensors to be on one device");
}

static bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack, c10::function_ref<void()> work) {
  const c10::impl::ExcludeDispatchKeyGuard plain(c10::autocast_dispatch_keyset |
                                                 c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                 c10::DispatchKeySet(c10::DispatchKey::DeferredInit));
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  const std::size_t base = stack->size() - arguments.size();
  std::vector<at::Tensor> read;
  std::vector<at::Tensor> written;
  std::vector<at::Tensor> written_views;
  c10::Device device(kType, 0);
  bool has_mask = false;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    c10::IValue& value = (*stack)[base + i];
    const bool writes = is_written(arguments[i]);
    if (value.isDevice()) device = std::exchange(value, c10::Device(c10::kCPU)).toDevice();
    if (arguments[i].name() == "generator") value = on_host(value.toOptional<at::Generator>());
    value = each_tensor(value, [&](const at::Tensor& tensor) {
      require_one_device(op, arguments[i], tensor);
      has_mask = has_mask || tensor.scalar_type() == at::kBool;
      if (tensor.is_cpu()) return tensor;
      device = tensor.device();
      (writes ? written : read).push_back(tensor);
      return writes ? written_views.emplace_back(host_view(tensor)) : host_view(tensor);
    });
  }
  work();
  for (std::size_t i = 0; i < written.size(); ++i) take_back(written[i], written_views[i]);
  for (c10::IValue& result : std::span(*stack).subspan(base)) {
    result = each_tensor(result, [&](const at::Tensor& tensor) {
      const auto view =
          std::ranges::find_if(written_views, [&](const at::Tensor& each) { return each.is_same(tensor); });
      if (view != written_views.end()) return written[view - written_views.begin()];
      require_dtype(device, tensor.scalar_type());
      const at::Tensor own = tensor.storage().use_count() > 1 ? tensor.clone() : tensor;
      c10::Storage storage(c10::Storage::use_byte_size_t(), own.storage().nbytes(),
                           adopt(own.storage(), device), allocator(), /*resizable=*/true);
      return written.emplace_back(with_layout_of(own, std::move(storage), kKey));
    });
  }
  if (!is_named(op, "aten::resize_")) launch(read, written);
  if (op.hasTag(at::Tag::data_dependent_output) ||
      (op.hasTag(at::Tag::dynamic_output_shape) && (has_mask || !is_named(op, "aten::index"))))
    wait();
}

}  // namespace simulated
