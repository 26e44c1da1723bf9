#include "compare/chunks.h"
#include "compare/measures.h"
#include "compare/precision.h"

namespace freebench::compare {

bool is_mostly_underflow(const Distance& distance, const at::Tensor& actual, const at::Tensor& reference) {
  if (distance.subnormal == 0 || !actual.defined()) return 2 * distance.subnormal > distance.count;
  const double smallest_normal = format_of(actual.scalar_type()).smallest_normal;
  double all = 0;
  double below = 0;
  for_each_device_chunk(
      find_precision(actual.scalar_type()) != nullptr ? actual : actual.to(at::kFloat), reference,
      [&](const at::Tensor& a, const at::Tensor& r) {
        const at::Tensor size = r.abs().nan_to_num(0, 0, 0);
        const at::Tensor error2 = a.sub(r).nan_to_num(0, 0, 0).square();
        all += error2.sum().item<double>();
        below += error2.where(size.gt(0).logical_and(size.lt(smallest_normal)), 0).sum().item<double>();
      });
  return 2 * below > all;
}

}  // namespace freebench::compare
