#include "compare/extremes.h"

#include <ATen/ops/aminmax.h>
#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>

#include <cmath>

#include "compare/chunks.h"
#include "compare/precision.h"

namespace freebench::compare {

bool has_extremes_kernel(const at::Tensor& tensor, Route route) {
  return kernels_for(tensor, route) != nullptr && tensor.element_size() > 1;
}

Extremes extremes(const at::Tensor& tensor, Route route) {
  if (!has_extremes_kernel(tensor, route)) {
    DeviceExtremes device;
    const DeviceExtremes::Slot slot = device.add(tensor);
    device.send();
    return slot.get();
  }
  const auto kernel = kernels_of(route)->extremes;
  if (tensor.numel() > HostChunks::kSize || !tensor.is_non_overlapping_and_dense()) {
    return HostChunks(tensor, tensor)
        .sum<Extremes>(
            [&](Run run, Run /*same*/, std::int64_t count, Extremes& sums) { kernel(run, count, sums); });
  }
  Extremes found;
  kernel({tensor.const_data_ptr(), element_of(tensor.scalar_type())}, tensor.numel(), found);
  return found;
}

Extremes DeviceExtremes::Slot::get() const {
  if (!page->sent) throw std::logic_error("extremes were read before they were sent");
  const at::Tensor& rows = page->sent->get();
  const auto at = [&](std::int64_t index) -> double {
    const void* data = rows.const_data_ptr();
    switch (rows.scalar_type()) {
      case at::kHalf:
        return static_cast<const at::Half*>(data)[index];
      case at::kBFloat16:
        return static_cast<const at::BFloat16*>(data)[index];
      case at::kFloat:
        return static_cast<const float*>(data)[index];
      default:
        return static_cast<const double*>(data)[index];
    }
  };
  const double least = at(2 * row);
  const double most = at((2 * row) + 1);
  return {larger(0.0, most), larger(0.0, -least), std::isnan(least) || std::isnan(most)};
}

DeviceExtremes::Slot DeviceExtremes::add(const at::Tensor& tensor) {
  constexpr std::int64_t kRows = 512;
  // float8 has no reductions, and bfloat16 holds all of its values.
  const at::Tensor values = tensor.element_size() == 1 ? tensor.to(at::kBFloat16) : tensor;
  const c10::Stream stream = current_stream(values.device());
  const auto fits = [&](const std::shared_ptr<Page>& each) {
    return each->stream == stream && each->rows.dtype() == values.dtype();
  };
  auto page = std::ranges::find_if(open_, fits);
  if (page != open_.end() && (*page)->used == kRows) {
    send();
    page = open_.end();
  }
  if (page == open_.end())
    page = open_.insert(page, std::make_shared<Page>(Page{stream, at::empty({kRows, 2}, values.options())}));
  const std::int64_t row = (*page)->used++;
  at::Tensor least = (*page)->rows.as_strided({}, {}, 2 * row);
  at::Tensor most = (*page)->rows.as_strided({}, {}, (2 * row) + 1);
  at::aminmax_out(least, most, values);
  return {*page, row};
}

void DeviceExtremes::send() {
  for (const std::shared_ptr<Page>& page : std::exchange(open_, {})) {
    const c10::StreamGuard on_its_stream(page->stream);
    page->sent.emplace(std::exchange(page->rows, {}));
  }
}

}  // namespace freebench::compare
