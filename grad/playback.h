// Runs a tape's kernels again. See Note [The tape].
#pragma once

#include "grad/tape.h"

namespace freebench::grad {

/// A buffer's values before the kernel at this position.
struct Moment {
  std::shared_ptr<Buffer> buffer;
  std::size_t position = SIZE_MAX;
};

/// The buffers' values in one replay.
class Lane {
 public:
  using Tensors = std::vector<at::Tensor>;
  /// Nothing stands for the program's own dtypes.
  using Width = std::optional<at::ScalarType>;
  /// The values of a leaf that is about to be converted to the dtype.
  using Start = std::function<at::Tensor(const Leaf&, at::ScalarType)>;

  explicit Lane(Start start) : start_(std::move(start)) {}
  static Lane real();
  static Lane wide();

  /// The kernel may write into them.
  Tensors operands(const TapedKernel& kernel, Width width);
  void commit(const TapedKernel& kernel, const Tensors& operands, const Tensors& results);
  /// Both, with the call between. Throws Skipped.
  void run(const TapedKernel& kernel, Width width);

  /// Flat. Without a device, they are wherever they were.
  at::Tensor values(const Buffer& buffer, at::ScalarType dtype, std::optional<at::Device> device = {});
  void set(const Buffer& buffer, at::Tensor flat) { values_[&buffer] = {perturb::Held(std::move(flat))}; }
  void release(const Buffer* buffer) { values_.erase(buffer); }

 private:
  struct Values {
    perturb::Held flat;
    bool is_own = false;
  };

  at::Tensor writable(const Buffer& buffer, at::ScalarType dtype, std::optional<at::Device> device);
  [[nodiscard]] at::Tensor start_of(const Leaf& leaf, at::ScalarType dtype,
                                    std::optional<at::Device> device) const;

  Start start_;
  std::unordered_map<const Buffer*, Values> values_;
};

/// The kernel's results on these operands, with the program's choice wherever the twin took that.
Lane::Tensors results_of(const TapedKernel& kernel, const Lane::Tensors& operands, Lane::Width width);

/// The kernels that some moments depend on.
class Playback {
 public:
  /// Gets the index of a moment, and the buffer's flat values.
  using Deliver = c10::function_ref<void(std::size_t, const at::Tensor&)>;

  /// The tape must outlast it, and not change.
  Playback(const Tape& tape, std::vector<Moment> moments);

  [[nodiscard]] std::span<const TapedKernel* const> kernels() const { return kernels_; }

  /// Calls `step` for each kernel, and frees each buffer after its last use. The first lane delivers.
  void play(std::initializer_list<Lane*> lanes, c10::function_ref<void(const TapedKernel&)> step,
            Deliver deliver) const;

 private:
  std::vector<Moment> moments_;
  std::vector<const TapedKernel*> kernels_;
  std::unordered_map<const Buffer*, std::size_t> last_use_;  // a position; moments come before its kernel
};

}  // namespace freebench::grad
