// Note [Opaque calls]
// A compiled region or a Triton kernel does not pass the dispatcher. Its host describes each call as tensors
// and a way to run it again, and from there on it is an operator like any other.
//
// Under the shadow a compiled region is first rehearsed: its graph runs operator by operator, so that each
// line has twins. Each compiled result is then one opaque call whose input is the rehearsal's result, and
// whose twin is that input's. Whatever error it adds is the compiler's.
#pragma once

#include <ATen/core/ivalue.h>
#include <freebench/export.h>

#include <memory>
#include <span>

#include "common/precision.h"
#include "common/skip.h"
#include "common/source.h"

namespace freebench::intercept {

class FREEBENCH_API OpaqueCode : public torch::CustomClassHolder {
 public:
  /// Runs it on other tensors, in the order of OpaqueCall's three lists, and returns those that it makes.
  /// With `wide`, all of its arithmetic is to be in that dtype. Throws Skipped.
  virtual std::vector<at::Tensor> run(std::span<const at::Tensor> tensors,
                                      std::optional<at::ScalarType> wide) = 0;
  /// The result at this index is far off. `tensors` are the operands as they were; what is needed later is
  /// copied now. `came_in` is the error that the call has only magnified, or 0 if the fault is its own.
  virtual Explain study(std::span<const at::Tensor> tensors, std::size_t result, double came_in) = 0;
};

struct OpaqueCall {
  enum class Sort : std::uint8_t {
    kKernel,  ///< it may leave parts of what it writes as they were
    kRegion,
    // The results of a region that was rehearsed.
    kOutput,
    kLoss,
    kSaved,    ///< for backward alone
    kUpdated,  ///< an input
  };

  std::string name;  ///< such as "triton.softmax_kernel"
  Sort sort = Sort::kKernel;
  std::vector<at::Tensor> written;
  std::vector<at::Tensor> read;
  std::vector<at::Tensor> clobbered;  ///< read, and then used as scratch memory
  c10::intrusive_ptr<OpaqueCode> code;
  std::optional<Skip> skip;            ///< why it must not run again
  const Precision* lowered = nullptr;  ///< to what it rounds on purpose, if its tensors do not show that
  /// The real call. It is run once, and returns the tensors that it makes.
  std::function<std::vector<at::Tensor>()> proceed;
  /// Set by a listener that has scanned it and found a result that is not finite: a digit for each, 0 if it
  /// is.
  mutable std::string non_finite;
};

/// What this thread's listener wants of opaque code.
enum class OpaqueMode : std::uint8_t { kNothing, kWhole, kRehearsed, kScanned };
FREEBENCH_API OpaqueMode opaque_mode();

FREEBENCH_API bool is_listening();
FREEBENCH_API void call_opaque(const OpaqueCall& call);

/// Runs code whose operators are not to be seen. Those that follow it need not find its results' old twins.
FREEBENCH_API void run_unseen(const std::function<void()>& work);
/// Likewise, but the hook stays among this thread's dispatch keys, on which torch.compile builds its guards.
FREEBENCH_API void run_ignored(const std::function<void()>& work);
/// Before the first result of a rehearsed region: these are new, even if their memory is not.
FREEBENCH_API void forget_values(std::span<const at::Tensor> tensors);
/// Before a rehearsal: the region's node in autograd's graph belongs to the line that called it.
FREEBENCH_API void claim_region();

/// Until the next call, this thread's operators come from this line; from where the stack says, if it is
/// null.
FREEBENCH_API void set_source(const Source* source);
const Source* current_source();

/// Follows one call of a torch.autograd.Function, to compare its backward with the slope of its forward.
class FREEBENCH_API BackwardCheck {
 public:
  struct Function {
    std::string name;
    Source backward;
    std::vector<at::Tensor> inputs;
    std::vector<std::string> input_names;
    std::vector<bool> needs_gradient;
    std::vector<bool> has_own_buffer;  ///< to which a kernel may add the gradient, in place of returning it
    bool is_within_custom_call = false;
  };

  virtual ~BackwardCheck() = default;
  /// Undefined tensors stand for whatever is none. Without any outputs, forward has raised.
  virtual void forward_ended(std::span<const at::Tensor> outputs) = 0;
  virtual void backward_begins(std::span<const at::Tensor> cotangents) = 0;
  virtual void backward_ended(std::span<const at::Tensor> gradients) = 0;
};

/// Before its forward. Null unless this call is to be checked.
FREEBENCH_API std::shared_ptr<BackwardCheck> check_backward(const BackwardCheck::Function& function);

}  // namespace freebench::intercept
