// The wider twins. There is one per storage, with the same layout, so views share it as they share the
// storage.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>

#include "compare/deferred_queue.h"
#include "intercept/leaves.h"
#include "intercept/tensors.h"
#include "perturb/memory/held.h"
#include "perturb/shadow/lineage.h"
#include "perturb/shadow/storage_checksum.h"

namespace freebench::rules {
struct ErrorState;
}

namespace freebench::perturb {

/// A leaf's gradient, and where it lies in its storage.
struct LeafGradient {
  intercept::WeakTensor leaf;
  at::DimVector sizes;
  at::DimVector strides;
  std::int64_t offset = 0;
};

struct Twin {
  c10::weak_intrusive_ptr<c10::StorageImpl> real;
  at::ScalarType real_dtype;
  Held values;  ///< wide if floating
  StorageChecksum checksum;
  std::uint64_t last_use = 0;
  std::shared_ptr<rules::ErrorState> state;  ///< the handler's
  bool was_refreshed = false;  ///< a part was written behind the dispatcher's back; the handler resets it
  bool is_gradient = false;    ///< last written in backward
  bool is_parked = false;      ///< a finished gradient: only a later backward pass that adds to it finds it
  bool is_internal = false;    ///< made within a composite, so only autograd can hold it
  bool is_state = false;       ///< older than its twin, and written in place
  bool is_loss = false;
  bool is_in_graph = false;  ///< so autograd may be all that holds it
  int refreshes = 0;         ///< how often a part was written behind the dispatcher's back
  bool is_handed_over =
      false;  ///< see Note [A gradient is judged when it is handed over]; or made from one that is
  bool is_only_cast = false;            ///< a copy of exact values, in another dtype
  std::vector<LeafGradient> of_leaves;  ///< what autograd has put here, and nothing has used yet
  /// Alive while a collective that the twins follow is writing a part. No checksum holds meanwhile.
  std::weak_ptr<void> transfer;
  Lineage lineage;

  [[nodiscard]] bool holds_levels_of_integers() const {
    return lineage.role == Lineage::Role::kLevels && !c10::isFloatingType(real_dtype);
  }
  /// Whether it is that of a tensor which is stored in a quantised format.
  [[nodiscard]] bool is_quantized() const {
    return lineage.role == Lineage::Role::kLevels && c10::elementSize(real_dtype) == 1;
  }

  /// The part that corresponds to a view of the real storage. Unless a device is named, it may be on the
  /// host.
  [[nodiscard]] at::Tensor view_for(const at::Tensor& tensor, std::optional<at::Device> device = {}) const {
    return intercept::plain_view(device ? values.on(*device) : values.get(), tensor.sizes(), tensor.strides(),
                                 tensor.storage_offset());
  }
  /// Copies in whatever of `part` has changed, or has not been copied yet.
  StorageChecksum::Change catch_up(const Part& part, compare::Readout* readout = nullptr) {
    return checksum.refresh(part, [this] { return values.get(); }, readout);
  }
};

/// Twins are shared so that a call in progress keeps its own, whatever the store drops.
using TwinRef = std::shared_ptr<Twin>;

/// A tensor with no twin is exact: its twin would only be a copy.
class Twins {
 public:
  /// With `are_substituted`, each tensor is its twin, rounded.
  Twins(compare::DeferredQueue& queue, bool are_substituted)
      : queue_(queue), are_substituted_(are_substituted) {}

  /// Note [Hidden writes on a device]
  /// A step that defers learns of one only when it ends, too late to mend the twin: what came of that is
  /// given up. From then on, the place where it showed waits for the device.
  bool may_wait = false;
  /// Hears whether a twin on a device was behind its tensor. If the answer is ready, the twin has been
  /// mended.
  std::function<void(Twin&, compare::Lazy<bool>)> on_checksum;

  /// How often a twin was found to be behind its tensor.
  std::int64_t hidden_writes = 0;

  /// Null if there is none. Whatever of `part` was written behind the dispatcher's back is refreshed.
  TwinRef find(const Part& part);

  /// Says that `part` and its twin go together as they are now.
  void seal(Twin& twin, const Part& part);
  /// Without looking at any values.
  Twin* peek(const at::Tensor& tensor);

  /// For one that peek() has given.
  [[nodiscard]] TwinRef held(const Twin& twin) const { return twins_.at(twin.real._unsafe_get_target()); }

  /// Makes a parked twin one that can be found again.
  void resume(const at::Tensor& tensor);

  [[nodiscard]] bool is_parked(const at::Tensor& tensor) const;
  void park(Twin& twin) { twin.is_parked = has_parked_ = true; }
  /// The weights are being updated, so no more will be added to their gradients.
  void drop_parked();

  /// Makes one from the storage's present values; for a small part, the rest is copied when it is used. The
  /// caller seals it once it has written `part`.
  TwinRef create(const Part& part, at::ScalarType dtype, at::Device side);

  /// Makes `values` the twin of `tensor`. It takes their memory if `may_adopt` and the layout allows.
  TwinRef put(const at::Tensor& tensor, const at::Tensor& values, at::ScalarType dtype, bool may_adopt);

  /// The same where the tensor has just been written behind the dispatcher's back. It seals the twin.
  TwinRef replace(const at::Tensor& tensor, const at::Tensor& values, at::ScalarType dtype);

  /// For a tensor without a twin, as a weight is: itself in `dtype`, for one call.
  at::Tensor wide_copy(const at::Tensor& tensor, at::ScalarType dtype, at::Device side);

  /// On a device, create() and wide_copy() leave their results empty until this is called.
  void fill() { copies_.make(); }
  void drop(const at::Tensor& tensor) { erase(intercept::storage_of(tensor)); }
  void drop(const Twin& twin) { erase(twin.real._unsafe_get_target()); }

  /// Drops the twins of dead tensors, and those for which `unwanted` is true.
  void drop_if(c10::function_ref<bool(const Twin&)> unwanted);

  /// Drops them all but those of quantised tensors and of scales, which are all that is left of the exact
  /// values.
  void start_afresh();
  /// Drops those of dead tensors, from time to time.
  void tidy();

  /// Visits the twins of live tensors.
  void for_each(c10::function_ref<void(const TwinRef&)> visit);

  /// The last resort, when neither memory nor disk has room. Returns how many there were.
  std::int64_t drop_all();

 private:
  TwinRef insert(const at::Tensor& tensor, at::Tensor values);
  void erase(const c10::StorageImpl* storage);
  at::Tensor widened(const at::Tensor& tensor, at::ScalarType dtype, at::Device side);
  StorageChecksum::Change refresh(Twin& twin, const Part& part);

  ska::flat_hash_map<const c10::StorageImpl*, TwinRef> twins_;  // flat, since it is swept often
  compare::DeferredQueue& queue_;
  bool are_substituted_;
  compare::Copies copies_;
  bool has_parked_ = false;
  std::int64_t bytes_ = 0;
  std::int64_t next_sweep_ = 0;  // in bytes_
  std::uint64_t clock_ = 0;
};

}  // namespace freebench::perturb
