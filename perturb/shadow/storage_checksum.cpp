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

}  // namespace

void StorageChecksum::renew(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return;
  const Blocks blocks(tensor);
  if (const compare::Kernels* kernels =
          tensor.is_cpu() ? compare::kernels_of(compare::default_route()) : nullptr) {
    on_host_.resize(blocks.all);
    compare::checksums(*kernels, tensor, blocks.first, blocks.last, on_host_.data() + blocks.first);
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

StorageChecksum::Change StorageChecksum::refresh(const at::Tensor& tensor, const at::Tensor& twin,
                                                 bool may_wait) {
  if (tensor.numel() == 0) return Change::kNone;
  if (on_device_.defined()) return refresh_on_device(tensor, twin, may_wait);
  if (is_open()) return Change::kNone;  // the call in progress has made the twin, and will take its checksum
  const Blocks blocks(tensor);
  if (std::ssize(on_host_) != blocks.all) return Change::kAll;
  c10::SmallVector<std::uint64_t, 64> now(blocks.last - blocks.first);
  compare::checksums(*compare::kernels_of(compare::default_route()), tensor, blocks.first, blocks.last,
                     now.data());
  Change change = Change::kNone;
  for (std::int64_t block = blocks.first; block < blocks.last; ++block) {
    const std::int64_t begin = block;
    for (; block < blocks.last && now[block - blocks.first] != on_host_[block]; ++block)
      on_host_[block] = now[block - blocks.first];
    if (block == begin) continue;
    if (block - begin == blocks.all) return Change::kAll;
    const auto part = [&](const at::Tensor& flat) {
      return flat.slice(0, begin * blocks.elements, block * blocks.elements);
    };
    part(twin).copy_(part(compare::flat_view(tensor.storage(), tensor.scalar_type())));
    change = Change::kSome;
  }
  return change;
}

}  // namespace freebench::perturb
