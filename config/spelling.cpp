#include "config/spelling.h"

#include <torch/csrc/jit/frontend/edit_distance.h>

#include <algorithm>
#include <boost/algorithm/string/case_conv.hpp>
#include <boost/algorithm/string/join.hpp>

namespace freebench {

std::vector<std::string> nearest_names(std::string_view typed, std::vector<std::string> candidates,
                                       std::size_t count) {
  const std::string folded = boost::to_lower_copy(std::string(typed.substr(0, 200)));
  std::ranges::sort(candidates, {}, [&](const std::string& each) {
    return std::pair(torch::jit::ComputeEditDistance(folded.c_str(), boost::to_lower_copy(each).c_str(), 0),
                     each);
  });
  candidates.resize(std::min(count, candidates.size()));
  return candidates;
}

std::string nearest(std::string_view typed, const std::vector<std::string>& candidates) {
  return boost::join(nearest_names(typed, candidates, 1), "");
}

std::string suggest(std::string_view typed, const std::vector<std::string>& candidates) {
  return "did you mean '" + nearest(typed, candidates) + "'? The choices are " +
         boost::join(candidates, ", ");
}

}  // namespace freebench
