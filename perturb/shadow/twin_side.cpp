// Where a kernel's second run takes place: on its device or, if it is too large for that one's limit, on the
// host.
#include "intercept/references.h"
#include "perturb/shadow/ties.h"
#include "perturb/shadow/twin_run.h"

namespace freebench::perturb {

std::int64_t TwinRun::bytes_needed() const {
  std::int64_t bytes = 0;
  for (std::size_t i = 0; i < replay_.operands().size(); ++i) {
    const intercept::Operand& operand = replay_.operands()[i];
    const bool needs_whole = operand.is_written() || shadow_.twins.peek(replay_.whole(i)) != nullptr;
    const std::size_t elements = needs_whole
                                     ? replay_.whole(i).storage().nbytes() / operand.tensor.itemsize()
                                     : std::min(operand.tensor.numel(), intercept::extent_of(operand.tensor));
    bytes += static_cast<std::int64_t>(elements * c10::elementSize(dtype));
  }
  return bytes;
}

/// Those that compute beside the program's own tensors cannot.
bool TwinRun::may_run_on_host() const {
  const Operator& op = replay_.op();
  const bool has_kernel =
      op.reference->is_set() || (op.runs_on_cpu && !op.custom && !op.is(Family::kNeverWide));
  const bool is_quantized =
      quantization && (quantization->reads_levels() || quantization->is_tentative() || quantization->step ||
                       has_narrow_levels() || quantization->rounds_scale());
  return has_kernel && !op.is(Family::kOpaque) && (!follows_program(op) || op.is(Family::kReturnsMask)) &&
         !is_quantized && !probe && shadow_.may_use_host;
}

void TwinRun::choose_side(std::int64_t bytes) {
  Memory& memory = shadow_.memory;
  if (memory.fits(bytes, replay_.device())) return;
  if (may_run_on_host()) return replay_.widen_on_host(memory.call_bytes(replay_.device()));
  if (!memory.can_make_room(bytes, replay_.device())) throw Skipped{Skip::kMemoryLimit};
}

/// Their size shows only once the real call has made them.
void TwinRun::make_room_for_results() {
  std::int64_t bytes = operand_bytes_;
  for (const at::Tensor& result : checked_.results)
    bytes += result.defined() ? result.numel() * static_cast<std::int64_t>(c10::elementSize(dtype)) : 0;
  if (!shadow_.memory.fits(bytes, replay_.device()) && !move_to_host()) choose_side(bytes);
}

bool TwinRun::move_to_host() {
  if (replay_.widens_on_host()) return true;
  if (replay_.op().writes || !may_run_on_host()) return false;
  replay_.widen_on_host(shadow_.memory.call_bytes(replay_.device()));
  for (std::size_t i = 0; i < wide.size(); ++i) {
    const at::Tensor there = intercept::moved(wide[i], at::kCPU);
    wide[i] =
        is_widened(i) ? intercept::converted(there, c10::promoteTypes(there.scalar_type(), dtype)) : there;
  }
  return true;
}

}  // namespace freebench::perturb
