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
      : bytes(compare::checksum_bytes(tensor.storage())),
        first(tensor.storage_offset() * tensor.element_size() / bytes),
        last(up_to((tensor.storage_offset() + intercept::extent_of(tensor)) * tensor.element_size(), bytes)),
        all(up_to(static_cast<std::int64_t>(tensor.storage().nbytes()), bytes)),
        elements(bytes / tensor.element_size()) {}

  static std::int64_t up_to(std::int64_t end, std::int64_t size = kChecksumBytes) {
    return (end + size - 1) / size;
  }

  void copy(const at::Tensor& tensor, const at::Tensor& twin, std::int64_t begin, std::int64_t end) const {
    const auto run = [&](const at::Tensor& flat) { return flat.slice(0, begin * elements, end * elements); };
    run(twin).copy_(run(compare::flat_view(tensor.storage(), tensor.scalar_type())));
  }

  std::int64_t bytes;  // in each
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
  compare::checksums(*compare::kernels_of(std::max(compare::default_route(), compare::Route::kBaseline)),
                     tensor, first, last, into);
  std::replace(into, into + (last - first), kInvalid, kInvalid + 1);
}

}  // namespace

bool Part::is_small() const {
  const std::int64_t values =
      rows == nullptr ? tensor.numel() : tensor.numel() / tensor.size(rows->dim) * rows->numbers.numel();
  return intercept::is_small_part(values,
                                  static_cast<std::int64_t>(tensor.storage().nbytes() / tensor.itemsize())) &&
         tensor.is_cpu();
}

void StorageChecksum::invalidate(const at::Tensor& tensor) {
  has_gaps_ = true;
  on_host_.assign(Blocks(tensor).all, kInvalid);
}

std::vector<StorageChecksum::Pending> StorageChecksum::take_on_device(const at::Tensor& tensor,
                                                                      compare::Readout* readout) {
  const Blocks blocks(tensor);
  const auto sums = std::make_shared<const compare::Lazy<std::vector<double>>>(
      compare::checksums_on_device(tensor.storage(), blocks.first, blocks.last, readout));
  std::vector<Pending> each(blocks.last - blocks.first);
  for (std::size_t i = 0; i < each.size(); ++i) each[i] = {sums, i};
  return each;
}

void StorageChecksum::renew(const Part& part, compare::Readout* readout) {
  const at::Tensor& tensor = part.tensor;
  if (tensor.numel() == 0) return;
  const Blocks blocks(tensor);
  if (tensor.is_cpu()) {
    on_host_.resize(blocks.all);
    for (const auto& [first, last] : BlockRuns(part).runs)
      take_checksums(tensor, first, last, on_host_.data() + first);
    return;
  }
  on_device_.resize(blocks.all);
  std::ranges::move(take_on_device(tensor, readout), on_device_.begin() + blocks.first);
}

compare::Lazy<bool> StorageChecksum::has_changed(const at::Tensor& tensor, compare::Readout& readout) const {
  if (tensor.numel() == 0 || is_open()) return false;
  const Blocks blocks(tensor);
  return compare::Lazy<bool>(
      [known = std::vector(on_device_.begin() + blocks.first, on_device_.begin() + blocks.last),
       now = take_on_device(tensor, &readout)] {
        return !std::ranges::equal(known, now, std::not_fn(&Pending::is_other_than));
      });
}

bool StorageChecksum::differs_from(const at::Tensor& tensor) const {
  StorageChecksum now;
  now.renew(tensor, nullptr);
  return now.on_host_ != on_host_ ||
         !std::ranges::equal(on_device_, now.on_device_, std::not_fn(&Pending::is_other_than));
}

StorageChecksum::Change StorageChecksum::refresh_on_device(const at::Tensor& tensor, TwinValues twin,
                                                           compare::Readout* readout) {
  const Blocks blocks(tensor);
  const std::vector<Pending> now = take_on_device(tensor, readout);
  if (readout != nullptr) readout->read();
  std::int64_t written = 0;
  for (std::int64_t block = blocks.first; block < blocks.last; ++block) {
    if (!std::exchange(on_device_[block], now[block - blocks.first]).is_other_than(now[block - blocks.first]))
      continue;
    if (++written == blocks.all) return Change::kAll;
    blocks.copy(tensor, twin(), block, block + 1);
  }
  return written > 0 ? Change::kSome : Change::kNone;
}

StorageChecksum::Change StorageChecksum::refresh(const Part& part, TwinValues twin,
                                                 compare::Readout* readout) {
  const at::Tensor& tensor = part.tensor;
  if (tensor.numel() == 0) return Change::kNone;
  if (is_open()) return Change::kNone;  // the call in progress has made the twin, and will take its checksum
  if (!tensor.is_cpu()) return refresh_on_device(tensor, twin, readout);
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
      blocks.copy(tensor, twin(), begin, block);
      if (written > 0) change = Change::kSome;
    }
  }
  return change;
}

}  // namespace freebench::perturb
