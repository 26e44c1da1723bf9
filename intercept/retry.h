// Makes a call of the program's again, after freebench has given back the memory that it lacked.
#pragma once

#include <c10/util/FunctionRef.h>

#include "intercept/hook.h"

namespace freebench::intercept {

/// Runs the real call. If a device is out of memory, it calls `give_way` and tries again, twice at most. A
/// call that may have changed something by then gets one try, after `leave_room` for a few times its
/// operands' bytes.
void with_room(Call& call, Listener* inner, c10::function_ref<void(std::int64_t)> leave_room,
               c10::function_ref<void(bool is_last_chance)> give_way);

}  // namespace freebench::intercept
