#include "report/findings.h"

#include <algorithm>
#include <ranges>

namespace freebench {

FindingKey key_of(const Finding& finding) {
  return {finding.file,  finding.line, operator_of(finding),      finding.stage,
          finding.layer, finding.kind, finding.severity == "note"};
}

void join_by_cause(std::vector<Finding>& findings) {
  std::map<FindingKey, std::size_t> index;
  std::vector<Finding> joined;
  for (Finding& each : findings) {
    const auto [entry, is_new] = index.try_emplace(key_of(each), joined.size());
    if (is_new) joined.push_back(each);
    Finding& first = joined[entry->second];
    first.modules.push_back(each.module);
    if (is_new) continue;
    first.count += each.count;
    first.step = std::min(first.step, each.step);
    if (first.reproducer.empty()) first.reproducer = each.reproducer;
    if (first.batch.empty()) first.batch = each.batch;
  }
  findings = std::move(joined);
}

const Frame* users_frame(const std::vector<Frame>& stack) {
  for (const Frame& each : stack | std::views::reverse) {
    if (each.file.find("-packages/") == std::string::npos) return &each;
  }
  return nullptr;
}

}  // namespace freebench
