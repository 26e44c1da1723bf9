#include "perturb/shadow/storage_checksum.h"

#include "compare/checksums.h"
#include "compare/chunks.h"
#include "intercept/tensors.h"

namespace freebench::perturb {
namespace {

using compare::kChecksumBytes;

/// The checksum blocks that a tensor touches.
struct Blocks {
  explicit Blocks(const at::Tensor& tensor)
      : first(tensor.storage_offset() * tensor.element_size() / kChecksumBytes),
        last(up_to((tensor.storage_offset() + intercept::extent_of(tensor)) * tensor.element_size())),
        all(up_to(static_cast<std::int64_t>(tensor.storage().nbytes()))),
        elements(kChecksumBytes / tensor.element_size()) {}

  static std::int64_t up_to(std::int64_t bytes) { return (bytes + kChecksumBytes - 1) / kChecksumBytes; }

  std::int64_t first;
  std::int64_t last;
  std::int64_t all;       // in the storage
  std::int64_t elements;  // in each
};

/// No block has this checksum.
constexpr std::uint64_t kInvalid = 0;

/// The runs of blocks that hold a part's values, rising and apart.
class BlockRuns {
 public:
  explicit BlockRuns(const Part& part) : item_(part.tensor.element_size()) {
    const at::Tensor& tensor = part.tensor;
    if (!part.is_small() || (part.rows == nullptr && tensor.is_non_overlapping_and_dense())) {
      add(tensor.storage_offset(), intercept::extent_of(tensor));
      return;
    }
    for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
      if (part.rows == nullptr || dim != part.rows->dim)
        dims_.emplace_back(tensor.stride(dim), tensor.size(dim));
    }
    std::ranges::sort(dims_, std::greater{});
    if (part.rows == nullptr) visit(tensor.storage_offset(), 0);
    for (std::int64_t i = 0; part.rows != nullptr && i < part.rows->numbers.numel(); ++i)
      visit(tensor.storage_offset() +
                (part.rows->numbers.const_data_ptr<std::int64_t>()[i] * tensor.stride(part.rows->dim)),
            0);
    std::ranges::sort(runs);
    for (const auto& [first, last] : std::exchange(runs, {})) {
      if (runs.empty() || first > runs.back().second) runs.emplace_back(first, last);
      runs.back().second = std::max(runs.back().second, last);
    }
  }

  c10::SmallVector<std::pair<std::int64_t, std::int64_t>, 1> runs;

 private:
  void add(std::int64_t offset, std::int64_t extent) {
    runs.emplace_back(offset * item_ / kChecksumBytes, Blocks::up_to((offset + extent) * item_));
  }

  /// A stride that is shorter than a block leaves none out.
  void visit(std::int64_t offset, std::size_t dim) {
    if (dim < dims_.size() && dims_[dim].first * item_ > kChecksumBytes) {
      for (std::int64_t i = 0; i < dims_[dim].second; ++i) visit(offset + (i * dims_[dim].first), dim + 1);
      return;
    }
    std::int64_t extent = 1;
    for (; dim < dims_.size(); ++dim) extent += dims_[dim].first * (dims_[dim].second - 1);
    add(offset, extent);
  }

  std::int64_t item_;
  c10::SmallVector<std::pair<std::int64_t, std::int64_t>, 6> dims_;  // strides and sizes, outermost first
};

void take_checksums(const at::Tensor& tensor, std::int64_t first, std::int64_t last, std::uint64_t* into) {
  compare::checksums(*compare::kernels_of(compare::default_route()), tensor, first, last, into);
  std::replace(into, into + (last - first), kInvalid, kInvalid + 1);
}

}  // namespace

bool Part::is_small() const {
  const std::int64_t values =
      rows == nullptr ? tensor.numel() : tensor.numel() / tensor.size(rows->dim) * rows->numbers.numel();
  return intercept::is_small_part(values,
                                  static_cast<std::int64_t>(tensor.storage().nbytes() / tensor.itemsize())) &&
         compare::kernels_for(tensor) != nullptr;
}

void StorageChecksum::invalidate(const at::Tensor& tensor) {
  has_gaps_ = true;
  on_host_.assign(Blocks(tensor).all, kInvalid);
}

void StorageChecksum::renew(const Part& part) {
  const at::Tensor& tensor = part.tensor;
  if (tensor.numel() == 0) return;
  const Blocks blocks(tensor);
  if (tensor.is_cpu() && compare::default_route() != compare::Route::kAten) {
    on_host_.resize(blocks.all);
    for (const auto& [first, last] : BlockRuns(part).runs)
      take_checksums(tensor, first, last, on_host_.data() + first);
    return;
  }
  if (!on_device_.defined()) on_device_ = tensor.new_zeros({blocks.all}, at::kInt);
  on_device_.slice(0, blocks.first, blocks.last)
      .copy_(compare::checksums_on_device(tensor, blocks.first, blocks.last));
}

StorageChecksum::Change StorageChecksum::refresh_on_device(const at::Tensor& tensor, const at::Tensor& twin,
                                                           bool may_wait) {
  const Blocks blocks(tensor);
  const at::Tensor now = compare::checksums_on_device(tensor, blocks.first, blocks.last);
  const at::Tensor known = on_device_.slice(0, blocks.first, blocks.last);
  const at::Tensor is_stale = now.ne(known);
  const std::int64_t stale = may_wait ? is_stale.sum().item<std::int64_t>() : 0;
  if (may_wait && stale == 0) return Change::kNone;
  if (stale == blocks.all) return Change::kAll;
  const auto part = [&](const at::Tensor& flat) {
    return flat.slice(0, blocks.first * blocks.elements, blocks.last * blocks.elements);
  };
  const at::Tensor real = part(compare::flat_view(tensor.storage(), tensor.scalar_type()));
  const at::Tensor takes_real =
      is_stale.unsqueeze(1).expand({-1, blocks.elements}).flatten().slice(0, 0, real.numel());
  part(twin).copy_(real.where(takes_real, part(twin)));
  known.copy_(now);
  return may_wait ? Change::kSome : Change::kNone;
}

StorageChecksum::Change StorageChecksum::refresh(const Part& part, const at::Tensor& twin, bool may_wait) {
  const at::Tensor& tensor = part.tensor;
  if (tensor.numel() == 0) return Change::kNone;
  if (on_device_.defined()) return refresh_on_device(tensor, twin, may_wait);
  if (is_open()) return Change::kNone;  // the call in progress has made the twin, and will take its checksum
  const Blocks blocks(tensor);
  if (std::ssize(on_host_) != blocks.all) return Change::kAll;
  Change change = Change::kNone;
  for (const auto& [first, last] : BlockRuns(part).runs) {
    c10::SmallVector<std::uint64_t, 64> now(last - first);
    take_checksums(tensor, first, last, now.data());
    for (std::int64_t block = first; block < last; ++block) {
      const std::int64_t begin = block;
      std::int64_t written = 0;
      for (; block < last && now[block - first] != on_host_[block]; ++block)
        written += std::exchange(on_host_[block], now[block - first]) == kInvalid ? 0 : 1;
      if (block == begin) continue;
      if (written == blocks.all) return Change::kAll;
      const auto run = [&](const at::Tensor& flat) {
        return flat.slice(0, begin * blocks.elements, block * blocks.elements);
      };
      run(twin).copy_(run(compare::flat_view(tensor.storage(), tensor.scalar_type())));
      if (written > 0) change = Change::kSome;
    }
  }
  return change;
}

}  // namespace freebench::perturb
