#include "intercept/retry.h"

#include <c10/util/accumulate.h>

#include "intercept/tensors.h"
#include "intercept/traverse.h"

namespace freebench::intercept {
namespace {

/// For its results and its temporaries. A call without operands shows its size only by a shape.
std::int64_t bytes_wanted_by(const Call& call) {
  constexpr std::int64_t kTimes = 4;
  std::int64_t bytes = 0;
  for (std::size_t i = 0; i < call.values().size(); ++i) {
    const c10::IValue& value = call.values()[i];
    std::int64_t largest = 0;
    for_each_tensor(value, [&](const at::Tensor& each) {
      if (!skip_reason(each) && !each.is_cpu())
        largest = std::max(largest, each.numel() * each.element_size());
    });
    if (value.isIntList() && call.op().arguments[i].name == "size")
      largest = c10::multiply_integers(value.toIntVector()) * 4;
    bytes += largest;
  }
  return kTimes * bytes;
}

}  // namespace

void with_room(Call& call, Listener* inner, c10::function_ref<void(std::int64_t)> leave_room,
               c10::function_ref<void(bool)> give_way) {
  const Operator& op = call.op();
  if (op.writes || op.draws || op.custom || call.opaque() != nullptr) {
    leave_room(bytes_wanted_by(call));
    return call.proceed(inner);
  }
  const std::vector<c10::IValue> arguments(call.values().begin(), call.values().end());
  for (const bool is_last_chance : {false, true}) {
    try {
      return call.proceed(inner);
    } catch (const c10::OutOfMemoryError&) {
      call.answer(arguments);
    }
    give_way(is_last_chance);
  }
  call.proceed(inner);
}

}  // namespace freebench::intercept
