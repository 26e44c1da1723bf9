// What the calls of a shadowed session share.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>

#include <mutex>
#include <thread>

#include "intercept/aside.h"
#include "intercept/tensors.h"
#include "session/reductions.h"
#include "session/slope_check.h"
#include "shadow/shadow.h"

namespace freebench {

struct ShadowState {
  explicit ShadowState(Context& shared);

  /// Runs freebench's own work on the shadow.
  void aside(const auto& work) {
    const auto lock = lock_politely(mutex, *context.host);
    const intercept::Aside aside;
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    try {
      work();
    } catch (const std::exception& error) {
      if (intercept::tells_of_no_memory(error)) shadow.ledger.dropped_twins(shadow.twins.give_way());
      throw;
    }
  }

  /// With a budget they are few, so that a checked step has a cost that can be planned for.
  [[nodiscard]] std::int64_t probes_per_step() const;

  Context& context;
  std::mutex mutex;  ///< for `shadow`; never held during the program's own work
  shadow::Shadow shadow;
  SlopeCheck slopes;
  ReductionJudge judge;
  Collectives collectives;
  std::atomic<bool> in_backward = false;
  std::atomic<std::thread::id> graph_thread = std::this_thread::get_id();  ///< the last to add to the graph
};

}  // namespace freebench
