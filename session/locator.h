// Finds the place of the call in progress, in forward and in backward.
#pragma once

#include <freebench/host.h>

#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>

#include "intercept/graph.h"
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
  bool runs_user_code() { return !host_.locate().awaits_backward; }

  /// Says that the nodes which this thread made since it last said so belong to `place`.
  void claim_nodes(const Place* place);

  /// Forgets the nodes from before the previous step.
  void end_step();

 private:
  struct Claim {
    std::uint64_t end;  // one past its last sequence number
    const Place* place;
    std::int64_t step;
  };
  struct Claims {
    std::uint64_t begin = 0;
    std::deque<Claim> list;
  };

  const Place* intern(std::string_view file, int line, std::string_view module);
  const Place* place_of(intercept::NodeNumber node);

  Host& host_;
  Place fallback_;
  std::mutex mutex_;
  std::unordered_multimap<std::size_t, Place> places_;  // by hash, so that looking one up copies no text
  std::map<std::uint64_t, Claims> claims_;              // by thread
  std::int64_t step_ = 0;
};

}  // namespace freebench
