// Finds the place of the call in progress, in forward and in backward.
#pragma once

#include <freebench/host.h>

#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>

#include "intercept/graph.h"
#include "intercept/operator.h"
#include "report/label.h"

namespace freebench {

/// Safe to use from several threads.
class Locator {
 public:
  /// `fallback` stands in where the host knows no line.
  Locator(Host& host, Place fallback) : host_(host), fallback_(std::move(fallback)) {}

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
  const intercept::Operator* name(Label& label, const intercept::Operator& op);

  /// The same line, in another module.
  const Place* within(const Place& line, const std::string& module);

  /// Says that the nodes which this thread made since it last said so belong to a forward call.
  void claim_nodes(const Label& label, const intercept::Operator& op);

  /// Says that they belong to calls which were let pass unnamed.
  void disown_nodes();
  /// Whether autograd is running a node of its own that no named call has claimed.
  bool runs_unclaimed_node();

  /// Forgets the nodes from before the previous step.
  void end_step();

 private:
  struct Claim {
    std::uint64_t end;  // one past its last sequence number
    const Place* place;
    const intercept::Operator* op;
    std::int64_t ordinal;
    std::int64_t step;
  };
  struct Claims {
    std::uint64_t begin = 0;
    std::deque<Claim> list;
  };

  const Place* intern(std::string_view file, int line, std::string_view module);
  void add_claim(Claim claim);
  const Claim* claim_of(intercept::NodeNumber node);
  /// With the claim, if the place is that of the forward call.
  std::pair<const Place*, std::optional<Claim>> locate();

  Host& host_;
  Place fallback_;
  std::mutex mutex_;
  std::unordered_multimap<std::size_t, Place> places_;  // by hash, so that looking one up copies no text
  std::map<std::uint64_t, Claims> claims_;              // by thread
  std::int64_t step_ = 0;
};

}  // namespace freebench
