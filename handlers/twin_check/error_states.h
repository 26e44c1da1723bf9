#pragma once

#include "perturb/shadow/twins.h"
#include "rules/error_state.h"

namespace freebench::handlers {

/// What is known of a twin's error. In a step that defers, it is filled in only when the queue is flushed.
inline const std::shared_ptr<rules::ErrorState>& state_of(perturb::Twin& twin) {
  if (!twin.state) twin.state = std::make_shared<rules::ErrorState>();
  if (std::exchange(twin.was_refreshed, false)) twin.state->update = nullptr;
  return twin.state;
}

}  // namespace freebench::handlers
