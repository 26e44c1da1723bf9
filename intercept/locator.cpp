#include "intercept/locator.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "intercept/opaque.h"

namespace freebench::intercept {
namespace {

/// Bounds the claims of a program that never ends a step.
constexpr std::size_t kMostClaims = 1 << 20;

}  // namespace

Stage Locator::current_stage() {
  if (const Source* source = current_source(); source != nullptr && source->is_backward)
    return Stage::kBackward;
  const std::optional<RunningNode> node = running_node();
  if (!node) return Stage::kForward;
  // Checkpointing repeats forward work within a backward pass, with the graph being recorded.
  const bool recomputes = c10::GradMode::is_enabled() && (node->is_custom || runs_user_code());
  return recomputes ? Stage::kForward : Stage::kBackward;
}

Label Locator::label(const Operator& op, Stage stage) {
  const Source* source = current_source();
  const bool is_counted = source != nullptr && source->ordinal;
  std::string alias =
      has_aliases_ && (stage == Stage::kForward || is_counted) ? host_.alias(*op.name, step_) : std::string();
  const std::scoped_lock lock(mutex_);
  if (counts_.size() <= op.id) counts_.resize(op.id + 1);
  const std::int64_t own = counts_[op.id].at(static_cast<std::size_t>(stage))++;
  return {.op = op.name,
          .ordinal = is_counted ? source->ordinal.value_or(own) : own,
          .stage = stage,
          .step = step_,
          .alias = std::move(alias)};
}

const Place* Locator::intern(const Location& location) {
  const std::hash<std::string_view> hash;
  const std::size_t key = (((hash(location.file) * 31) + hash(location.module)) * 31) + location.line;
  const auto [first, last] = places_.equal_range(key);
  for (auto entry = first; entry != last; ++entry) {
    const Place& place = entry->second;
    if (place.line == location.line && place.file == location.file && place.module == location.module &&
        place.is_in_module == location.is_in_module)
      return &place;
  }
  return &places_
              .emplace(key, Place{.file = std::string(location.file),
                                  .line = location.line,
                                  .module = std::string(location.module),
                                  .is_in_module = location.is_in_module,
                                  .stack = location.stack})
              ->second;
}

const Locator::Claim* Locator::claim_of(NodeNumber node) {
  const auto claims = claims_.find(node.thread);
  if (claims == claims_.end() || node.sequence < claims->second.begin) return nullptr;
  const auto claim = std::ranges::upper_bound(claims->second.list, node.sequence, {}, &Claim::end);
  return claim == claims->second.list.end() || claim->op == nullptr ? nullptr : &*claim;
}

Locator::Located Locator::located_within(const Located& outer, const Source& source) {
  const std::string& around = outer.place->module;
  const std::string module = around + (around.empty() || source.module.empty() ? "" : ".") + source.module;
  const std::scoped_lock lock(mutex_);
  const auto [entry, is_new] =
      joined_stacks_.try_emplace({outer.stack, source.file + ':' + std::to_string(source.line) + module});
  if (std::vector<Frame>& stack = entry->second; is_new) {
    if (outer.stack != nullptr) stack = *outer.stack;
    // A line within a kernel takes the place of the kernel's own.
    if (!stack.empty() && !source.stack.empty() && stack.back().file == source.stack[0].file &&
        stack.back().function == source.stack[0].function)
      stack.pop_back();
    stack.insert(stack.end(), source.stack.begin(), source.stack.end());
  }
  const bool has_line = !source.file.empty();
  return {intern({.file = has_line ? source.file : outer.place->file,
                  .line = has_line ? source.line : outer.place->line,
                  .module = module,
                  .is_in_module = outer.place->is_in_module || source.is_in_module,
                  .stack = &entry->second}),
          &entry->second, std::nullopt};
}

const Place* Locator::within(const Place& outer, const Source& source) {
  Source own = source;
  own.module.clear();  // that of `outer` holds it already
  return located_within({&outer, outer.stack, std::nullopt}, own).place;
}

Locator::Located Locator::locate() {
  const Source* source = current_source();
  return source != nullptr ? located_within(locate_on_stack(), *source) : locate_on_stack();
}

Locator::Located Locator::locate_on_stack() {
  const std::optional<RunningNode> node = running_node();
  Location location = host_.locate();  // may wait for Python's lock, so not under ours
  const std::scoped_lock lock(mutex_);
  const bool is_custom = node && node->is_custom;
  if (const Claim* forward = node ? claim_of(node->number) : nullptr) {
    if (location.awaits_backward)
      return {forward->place, forward->stack, is_custom ? std::nullopt : std::optional(*forward)};
    if (location.module.empty()) location.module = forward->place->module;
    location.is_in_module = location.is_in_module || forward->place->is_in_module;
  }
  if (location.file.empty())
    std::tie(location.file, location.line) = std::tie(fallback_.file, fallback_.line);
  location.is_in_module = location.is_in_module || !location.module.empty();
  return {intern(location), location.stack, std::nullopt};
}

const Place* Locator::here() { return locate().place; }

const Operator* Locator::name(Label& label, const Operator& op) {
  const auto [place, stack, forward] = locate();
  label.stack = stack;
  label.place = place;
  if (!forward || label.stage != Stage::kBackward) return &op;
  label.op = forward->op->name;
  label.ordinal = forward->ordinal;
  return forward->op;
}

const Place* Locator::within(const Place& line, const std::string& module) {
  const std::scoped_lock lock(mutex_);
  return intern({.file = line.file,
                 .line = line.line,
                 .module = module,
                 .is_in_module = line.is_in_module || !module.empty(),
                 .stack = line.stack});
}

void Locator::claim_nodes(const Label& label, const Operator& op) {
  add_claim({.place = label.place, .op = &op, .ordinal = label.ordinal, .stack = label.stack});
}

void Locator::disown_nodes() { add_claim({}); }

bool Locator::runs_unclaimed_node() {
  const std::optional<RunningNode> node = running_node();
  if (!node || node->is_custom || node->number.sequence == UINT64_MAX)
    return false;  // the last: it accumulates
  const std::scoped_lock lock(mutex_);
  return claim_of(node->number) == nullptr;
}

void Locator::add_claim(Claim claim) {
  const NodeNumber next = next_node();
  const std::scoped_lock lock(mutex_);
  Claims& claims = claims_[next.thread];
  if (!claims.list.empty() && claims.list.back().end == next.sequence) return;
  claim.end = next.sequence;
  claim.generation = generation_;
  claims.list.push_back(claim);
  if (claims.list.size() > kMostClaims) {
    claims.begin = claims.list.front().end;
    claims.list.pop_front();
  }
}

void Locator::begin_step(std::int64_t step) {
  const std::scoped_lock lock(mutex_);
  step_ = step;
  std::ranges::fill(counts_, std::array<std::int64_t, 2>{});
  for (auto& [thread, claims] : claims_) {
    for (; !claims.list.empty() && claims.list.front().generation < generation_; claims.list.pop_front()) {
      claims.begin = claims.list.front().end;
    }
  }
  ++generation_;
}

}  // namespace freebench::intercept
