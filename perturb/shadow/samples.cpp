#include "perturb/shadow/samples.h"

#include <ATen/ops/stack.h>

#include "compare/extremes.h"
#include "compare/precision.h"
#include "intercept/graph.h"
#include "perturb/shadow/shadow.h"

namespace freebench::perturb {
namespace {

constexpr std::int64_t kLeastSampled = 1 << 16;
constexpr std::int64_t kRuns = 128;
/// Values that are taken side by side, since the time goes into fetching cache lines.
constexpr std::int64_t kRunLength = 16;

/// Of a dense tensor, in the order of its memory. The stride is odd, so that every column is met.
at::Tensor sampled_view(const at::Tensor& tensor) {
  if (tensor.numel() < kLeastSampled)
    return intercept::plain_view(tensor, {1, tensor.numel()}, {1, 1}, tensor.storage_offset());
  return intercept::plain_view(tensor, {kRuns, kRunLength}, {((tensor.numel() / kRuns) - 1) | 1, 1},
                               tensor.storage_offset());
}

bool has_same_layout(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() == b.sizes() && !a.is_neg() &&
         (a.is_contiguous() ? b.is_contiguous()
                            : a.strides() == b.strides() && a.is_non_overlapping_and_dense());
}

bool lies_in_large_storage(const at::Tensor& tensor) {
  return std::cmp_greater_equal(tensor.storage().nbytes(), kLeastSampled * tensor.itemsize());
}

bool works_by_value(const intercept::Replay& replay) {
  const Operator& op = replay.op();
  if (!op.is_pointwise || op.custom || op.draws || !replay.is_plain()) return false;
  const std::optional<int> format = op.schema->argumentIndexWithName("memory_format");
  return !format || replay.arguments()[*format].isNone() ||
         replay.arguments()[*format].toMemoryFormat() == at::MemoryFormat::Preserve;
}

/// The operands that hold more than one value, for each item of a listwise call; or all as one item.
std::vector<c10::SmallVector<std::size_t, 4>> items_of(const intercept::Replay& replay) {
  const auto operands = replay.operands();
  std::vector<c10::SmallVector<std::size_t, 4>> items;
  for (std::size_t i = 0, item = 0; i < operands.size(); ++i) {
    item = i > 0 && operands[i].argument == operands[i - 1].argument ? item + 1 : 0;
    if (item == items.size()) items.emplace_back();
    const bool is_listed = replay.arguments()[operands[i].argument - replay.op().arguments.data()].isList();
    if (is_listed ? operands[i].tensor.numel() != 1
                  : operands[i].tensor.dim() > 0 && !replay.op().is(Family::kListwise))
      items[item].push_back(i);
  }
  return items;
}

compare::Lazy<bool> is_all_finite(const at::Tensor& tensor, compare::Readout* readout) {
  if (compare::has_extremes_kernel(tensor)) {
    const Extremes found = compare::extremes(tensor);
    return !found.has_nan && std::isfinite(found.above + found.below);
  }
  const auto [least, largest] = tensor.aminmax();
  return compare::Readout::fetch<bool>(
      readout, at::stack({least, largest}),
      [](std::span<const double> ends) { return std::isfinite(ends[0]) && std::isfinite(ends[1]); });
}

}  // namespace

Samples::Range Samples::range_of(const at::Tensor& tensor) {
  const std::int64_t first = tensor.storage_offset() * tensor.element_size();
  return {intercept::storage_of(tensor), first,
          first + (intercept::extent_of(tensor) * tensor.element_size())};
}

bool Samples::begins_update(const at::Tensor& tensor) const {
  return shadow_.owners.contains(intercept::storage_of(tensor)) || shadow_.twins.is_parked(tensor) ||
         entries_.contains(range_of(tensor));
}

Samples::Entry& Samples::copy_from(const at::Tensor& tensor) {
  const at::Tensor values = sampled_view(tensor);
  Entry& entry =
      entries_.try_emplace(range_of(tensor), Entry{tensor.storage().getWeakStorageImpl()}).first->second;
  if (!entry.stand_in.defined() || entry.stand_in.scalar_type() != tensor.scalar_type()) {
    if (entry.stand_in.defined()) shapes_.erase(intercept::storage_of(entry.stand_in));
    entry.stand_in = tensor.new_empty({values.numel()});
    shapes_[intercept::storage_of(entry.stand_in)] = at::DimVector(tensor.sizes());
  }
  entry.stand_in.view(values.sizes()).copy_(values);
  return entry;
}

at::Tensor Samples::stand_in_for(const intercept::Operand& operand) {
  const at::Tensor& tensor = operand.tensor;
  Entry& entry = copy_from(tensor);
  Twins& twins = shadow_.twins;
  if (const auto owner = shadow_.owners.find(intercept::storage_of(tensor)); owner != shadow_.owners.end())
    shadow_.owners.try_emplace(intercept::storage_of(entry.stand_in), owner->second);
  const TwinRef whole = twins.peek(entry.stand_in) == nullptr ? twins.find(tensor) : nullptr;
  if (whole && !whole->is_handed_over) {
    const at::Tensor values = sampled_view(whole->view_for(tensor)).reshape({-1});
    const TwinRef sample = twins.put(entry.stand_in, values, values.scalar_type(), /*may_adopt=*/false);
    sample->is_state = whole->is_state;
    twins.seal(*sample, entry.stand_in);
    shadow_.observer->sampled(*whole, *sample);
  }
  if (!operand.is_written()) return entry.stand_in;
  if (operand.is_input() && !entry.was_finite && twins.peek(entry.stand_in) == nullptr &&
      compare::find_precision(tensor.scalar_type()) != nullptr)
    entry.was_finite = is_all_finite(tensor, shadow_.context.queue.readout());
  entry.is_written = true;
  return entry.stand_in;
}

bool Samples::stores_gradient(const intercept::Replay& replay) const {
  const auto is_handed_over = [&](const intercept::Operand& each) {
    const Twin* twin = shadow_.twins.peek(each.tensor);
    return twin != nullptr && twin->is_handed_over && !each.is_written();
  };
  const auto is_range = [](const intercept::Operand& each) {
    return each.is_written() && lies_in_large_storage(each.tensor) &&
           each.tensor.nbytes() < each.tensor.storage().nbytes();
  };
  return std::ranges::any_of(replay.operands(), is_range) &&
         std::ranges::any_of(replay.operands(), is_handed_over) && works_by_value(replay);
}

bool Samples::is_part_of_update(const CheckedCall& checked) {
  const intercept::Replay& replay = *checked.replay;
  if (replay.records_graph()) is_after_backward_ = false;
  if (!is_after_backward_ || intercept::running_node() ||
      (checked.label.place != nullptr && checked.label.place->is_in_module))
    return is_updating_ = false;
  const auto operands = replay.operands();
  if (std::ranges::none_of(operands, lies_in_large_storage, &intercept::Operand::tensor) ||
      !works_by_value(replay))
    return false;
  return is_updating_ = is_updating_ || std::ranges::any_of(operands, [&](const auto& each) {
                          return begins_update(each.tensor);
                        });
}

Samples::Taken Samples::replace_operands(CheckedCall& checked) {
  intercept::Replay& replay = *checked.replay;
  if (!is_on || shadow_.keeps_gradients || (!is_part_of_update(checked) && !stores_gradient(replay)))
    return {};
  const auto operands = replay.operands();
  const auto is_large = [](const intercept::Operand& each) { return lies_in_large_storage(each.tensor); };
  Taken taken{.originals = std::vector<at::Tensor>(operands.size())};
  for (const auto& item : items_of(replay)) {
    at::Tensor& layout = taken.layouts.emplace_back();
    const auto is_alike = [&](std::size_t i) {
      const Twin* twin = shadow_.twins.peek(operands[i].tensor);
      return has_same_layout(operands[i].tensor, operands[item.front()].tensor) &&
             operands[i].tensor.numel() > 0 &&
             (twin == nullptr || (twin->lineage.role != Lineage::Role::kLevels && !twin->lineage.pending));
    };
    if (std::ranges::none_of(item, [&](std::size_t i) { return is_large(operands[i]); }) ||
        !std::ranges::all_of(item, is_alike))
      continue;
    layout = operands[item.front()].tensor;
    for (const std::size_t i : item)
      taken.originals[i] = std::exchange(operands[i].tensor, stand_in_for(operands[i]));
    has_twins_ = true;
  }
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (!taken.originals[i].defined() || !operands[i].is_written()) continue;
    shadow_.twins.drop(taken.originals[i]);
    shadow_.is_written(taken.originals[i], /*is_sampled=*/true);
    drop_twins_within(taken.originals[i], &entries_.at(range_of(taken.originals[i])));
  }
  return taken;
}

void Samples::replace_results(const Taken& taken, CheckedCall& checked) {
  if (taken.originals.empty()) return;
  const auto operands = checked.replay->operands();
  std::size_t written = 0;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i].is_written()) continue;
    ++written;
    if (taken.originals[i].defined()) copy_from(taken.originals[i]);
  }
  for (std::size_t i = written; i < checked.results.size(); ++i) {
    const at::Tensor& layout = taken.layouts[(i - written) % taken.layouts.size()];
    at::Tensor& result = checked.results[i];
    if (!layout.defined() || !result.defined()) continue;
    if (!has_same_layout(result, layout)) throw Skipped{Skip::kOtherShape};
    result = copy_from(result).stand_in;
  }
}

void Samples::drop_twins_within(const at::Tensor& tensor, const Entry* except) {
  const auto [storage, first, end] = range_of(tensor);
  for (auto each = entries_.lower_bound({storage, 0, 0});
       each != entries_.end() && each->first < Range(storage, end, 0); ++each) {
    if (std::get<2>(each->first) > first && &each->second != except)
      shadow_.twins.drop(each->second.stand_in);
  }
}

void Samples::forget(const at::Tensor& tensor) {
  if (has_twins_ && !intercept::skip_reason(tensor)) drop_twins_within(tensor, nullptr);
}

bool Samples::is_sampled(const at::Tensor& tensor) {
  const auto found = has_twins_ ? entries_.find(range_of(tensor)) : entries_.end();
  return found != entries_.end() && shadow_.twins.peek(found->second.stand_in) != nullptr;
}

at::IntArrayRef Samples::shape_of(const at::Tensor& tensor) const {
  const auto found = has_twins_ ? shapes_.find(intercept::storage_of(tensor)) : shapes_.end();
  return found != shapes_.end() ? found->second : tensor.sizes();
}

void Samples::clear() {
  entries_.clear();
  shapes_.clear();
}

std::vector<Samples::Written> Samples::end_step() {
  std::vector<Written> written;
  std::erase_if(entries_, [&](const auto& each) {
    return each.second.storage.expired() && shapes_.erase(intercept::storage_of(each.second.stand_in)) > 0;
  });
  for (auto& [range, entry] : entries_) {
    const auto [address, first, end] = range;
    const c10::Storage storage(entry.storage.lock());
    if (!std::exchange(entry.is_written, false) || !entry.was_finite || !storage ||
        std::cmp_less(storage.nbytes(), end))
      continue;
    const std::int64_t size = entry.stand_in.element_size();
    const at::Tensor whole =
        compare::flat_view(storage, entry.stand_in.scalar_type()).slice(0, first / size, end / size);
    const compare::Lazy<bool> is_finite = is_all_finite(whole, shadow_.context.queue.readout());
    written.push_back(
        {entry.stand_in, std::exchange(entry.was_finite, is_finite).value_or(false), is_finite});
  }
  is_after_backward_ = is_updating_ = false;
  return written;
}

}  // namespace freebench::perturb
