// Names the call in progress and finds its place, in forward and in backward.
#pragma once

#include <freebench/host.h>

#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>

#include "common/label.h"
#include "common/operator.h"
#include "common/source.h"
#include "intercept/graph.h"

namespace freebench::intercept {

/// Safe to use from several threads.
class Locator {
 public:
  /// `fallback` stands in where the host knows no line.
  Locator(Host& host, Place fallback)
      : host_(host), fallback_(std::move(fallback)), has_aliases_(host.has_aliases()) {}

  /// Names the call in progress, and counts it.
  Label label(const Operator& op) { return label(op, current_stage()); }
  Label label(const Operator& op, Stage stage);
  /// Recomputation within a backward pass counts as forward.
  Stage current_stage();
  [[nodiscard]] bool has_aliases() const { return has_aliases_; }
  [[nodiscard]] std::int64_t step() const { return step_; }

  /// In backward, that is the place of the forward call, unless the user's own code is running.
  const Place* here();

  /// Whether the user's own code is running within a backward pass: a hook, a recomputation, a custom
  /// backward.
  bool runs_user_code() {
    const Location location = host_.locate();
    return !location.awaits_backward || location.is_checkpointed;
  }

  /// Fills in the place of the call in progress. A call that autograd makes by itself also takes the name of
  /// the forward call that it serves. Returns the operator that the label then names.
  const Operator* name(Label& label, const Operator& op);

  /// A line within the opaque call at `outer`.
  const Place* within(const Place& outer, const Source& source);
  /// The same line, in another module.
  const Place* within(const Place& line, const std::string& module);

  /// Says that the nodes which this thread made since it last said so belong to a forward call.
  void claim_nodes(const Label& label, const Operator& op);

  /// Says that they belong to calls which were let pass unnamed.
  void disown_nodes();
  /// Whether autograd is running a node of its own that no named call has claimed.
  bool runs_unclaimed_node();

  /// Counts calls afresh, and forgets the nodes from before the previous step.
  void begin_step(std::int64_t step);

 private:
  struct Claim {
    std::uint64_t end;  // one past its last sequence number
    const Place* place;
    const Operator* op;
    std::int64_t ordinal;
    std::int64_t generation;
    const std::vector<Frame>* stack;
  };
  struct Claims {
    std::uint64_t begin = 0;
    std::deque<Claim> list;
  };

  struct Located {
    const Place* place;
    const std::vector<Frame>* stack;
    std::optional<Claim> forward;  // if the place is that of the forward call
  };

  const Place* intern(const Location& location);
  void add_claim(Claim claim);
  const Claim* claim_of(NodeNumber node);
  Located locate();
  Located locate_on_stack();
  Located located_within(const Located& outer, const Source& source);

  Host& host_;
  Place fallback_;
  bool has_aliases_;
  std::atomic<std::int64_t> step_ = 0;
  std::mutex mutex_;
  std::vector<std::array<std::int64_t, 2>> counts_;     // by operator and stage
  std::unordered_multimap<std::size_t, Place> places_;  // by hash, so that looking one up copies no text
  std::map<std::pair<const std::vector<Frame>*, std::string>, std::vector<Frame>> joined_stacks_;
  std::map<std::uint64_t, Claims> claims_;  // by thread
  std::int64_t generation_ = 0;             // how many steps have begun
};

}  // namespace freebench::intercept
