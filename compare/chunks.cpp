#include "compare/chunks.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "compare/precision.h"

namespace freebench::compare {
namespace {

template <std::size_t kWidth>
void copy_strided(const std::byte* from, std::int64_t stride, std::int64_t count, std::byte* to) {
  constexpr auto kStep = static_cast<std::int64_t>(kWidth);
  for (std::int64_t i = 0; i < count; ++i) std::memcpy(to + (i * kStep), from + (i * stride * kStep), kWidth);
}

void copy_row(const std::byte* from, std::int64_t stride, std::int64_t count, std::int64_t width,
              std::byte* to) {
  if (stride == 1) {
    std::memcpy(to, from, count * width);
  } else if (width == 2) {
    copy_strided<2>(from, stride, count, to);
  } else if (width == 4) {
    copy_strided<4>(from, stride, count, to);
  } else {
    copy_strided<8>(from, stride, count, to);
  }
}

}  // namespace

PairLayout::PairLayout(const at::Tensor& of_actual, const at::Tensor& of_reference)
    : sizes{1}, actual{1}, reference{1} {
  if (of_actual.is_contiguous() && of_reference.is_contiguous()) {
    sizes[0] = of_actual.numel();
    return;
  }
  Extents order(of_actual.dim());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::int64_t dim) { return of_actual.stride(dim); });
  for (const std::int64_t dim : order) {
    if (of_actual.size(dim) == 1) continue;
    if (of_actual.stride(dim) == actual.back() * sizes.back() &&
        of_reference.stride(dim) == reference.back() * sizes.back()) {
      sizes.back() *= of_actual.size(dim);
      continue;
    }
    if (sizes.back() == 1) sizes = actual = reference = {};
    sizes.push_back(of_actual.size(dim));
    actual.push_back(of_actual.stride(dim));
    reference.push_back(of_reference.stride(dim));
  }
}

HostChunks::HostChunks(const at::Tensor& actual, const at::Tensor& reference)
    : elements_(actual.numel()),
      layout_(actual, reference),
      actual_{static_cast<const std::byte*>(actual.const_data_ptr()), element_of(actual.scalar_type()),
              actual.element_size(), layout_.actual},
      reference_{static_cast<const std::byte*>(reference.const_data_ptr()),
                 element_of(reference.scalar_type()), reference.element_size(), layout_.reference} {}

Run HostChunks::run(const Side& side, std::int64_t first, std::int64_t count,
                    std::vector<double>& scratch) const {
  const PairLayout::Extents& sizes = layout_.sizes;
  std::int64_t expected = 1;
  std::size_t dense = 0;
  for (; dense < sizes.size() && side.strides[dense] == expected; ++dense) expected *= sizes[dense];
  if (dense == sizes.size()) return {.data = side.data + (first * side.width), .element = side.element};

  scratch.resize((count * side.width / sizeof(double)) + 1);
  auto* to = reinterpret_cast<std::byte*>(scratch.data());
  for (std::int64_t done = 0; done < count;) {
    std::int64_t offset = 0;
    std::int64_t rest = first + done;
    for (std::size_t dim = 0; dim < sizes.size(); rest /= sizes[dim++]) {
      offset += rest % sizes[dim] * side.strides[dim];
    }
    const std::int64_t length = std::min(count - done, sizes[0] - ((first + done) % sizes[0]));
    copy_row(side.data + (offset * side.width), side.strides[0], length, side.width,
             to + (done * side.width));
    done += length;
  }
  return {.data = to, .element = side.element};
}

void HostChunks::for_each(c10::function_ref<void(std::int64_t, Run, Run, std::int64_t)> visit) const {
  const auto walk = [&](std::int64_t begin, std::int64_t end) {
    std::vector<double> actual_scratch;
    std::vector<double> reference_scratch;
    for (std::int64_t chunk = begin; chunk < end; ++chunk) {
      const std::int64_t first = chunk * kSize;
      const std::int64_t size = std::min(kSize, elements_ - first);
      visit(chunk, run(actual_, first, size, actual_scratch), run(reference_, first, size, reference_scratch),
            size);
    }
  };
  if (count() > 1) {
    at::parallel_for(0, count(), 1, walk);
  } else {
    walk(0, count());
  }
}

void for_each_slice(const at::Tensor& actual, const at::Tensor& reference,
                    c10::function_ref<void(const at::Tensor&, const at::Tensor&)> visit, std::int64_t limit) {
  if (actual.numel() <= limit) {
    if (actual.numel() > 0) visit(actual, reference);
    return;
  }
  std::int64_t dim = 0;
  while (actual.size(dim) == 1) ++dim;
  const std::int64_t rows = std::max<std::int64_t>(1, limit / (actual.numel() / actual.size(dim)));
  for (std::int64_t row = 0; row < actual.size(dim); row += rows) {
    for_each_slice(actual.slice(dim, row, row + rows), reference.slice(dim, row, row + rows), visit, limit);
  }
}

void for_each_device_chunk(const at::Tensor& actual, const at::Tensor& reference,
                           c10::function_ref<void(const at::Tensor&, const at::Tensor&)> visit) {
  constexpr std::int64_t kTemporaryBytes = 128;  // for each element
  const at::ScalarType dtype = widest_dtype(actual.device());
  for_each_slice(
      actual, reference,
      [&](const at::Tensor& a, const at::Tensor& r) {
        visit(a.to(dtype).flatten(), r.to(dtype).to(a.device()).flatten());
      },
      std::clamp<std::int64_t>(scratch_bytes / kTemporaryBytes, kBlock, 1 << 20));
}

}  // namespace freebench::compare
