#include "compare/device/copies.h"

#include <ATen/ops/_foreach_copy.h>

#include <map>

namespace freebench::compare {

void Copies::make() {
  // Only dense tensors of one pair of dtypes share a launch.
  std::map<std::pair<at::ScalarType, at::ScalarType>, std::array<std::vector<at::Tensor>, 2>> alike;
  for (const auto& [to, from] : std::exchange(waiting_, {})) {
    if (from.device() == to.device() && from.is_non_overlapping_and_dense() &&
        from.strides() == to.strides() && !from.is_neg()) {
      auto& [targets, sources] = alike[{to.scalar_type(), from.scalar_type()}];
      targets.push_back(to);
      sources.push_back(from);
    } else {
      to.copy_(from.device() == to.device() ? from : from.to(to.scalar_type()));
    }
  }
  for (const auto& [dtypes, lists] : alike)
    lists[0].size() == 1 ? void(lists[0][0].copy_(lists[1][0])) : at::_foreach_copy_(lists[0], lists[1]);
}

}  // namespace freebench::compare
