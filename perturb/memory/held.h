// A flat tensor that freebench keeps between kernels. See Note [Within the job's memory].
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <memory>

#include "perturb/memory/residue.h"

namespace freebench::perturb {

/// While no view of it is alive, Memory may make it small, or move it from a device to the host. Copies share
/// one tensor. Use it within a Memory::Scope; it may die anywhere.
class Held {
 public:
  Held() = default;
  explicit Held(at::Tensor flat);
  /// For the twin of `real`, which it may be kept as a residue of.
  Held(at::Tensor flat, const at::Tensor& real);

  [[nodiscard]] bool defined() const { return entry_ != nullptr; }
  [[nodiscard]] std::int64_t numel() const { return entry_ ? entry_->count : 0; }
  [[nodiscard]] at::ScalarType scalar_type() const { return entry_->dtype; }
  [[nodiscard]] bool is_floating_point() const { return entry_ && c10::isFloatingType(entry_->dtype); }
  [[nodiscard]] std::int64_t nbytes() const { return entry_ ? entry_->whole_bytes() : 0; }
  /// False for a residue whose tensor has been freed or resized.
  [[nodiscard]] bool is_readable() const {
    return entry_ && (!entry_->residue || entry_->real_values().defined());
  }
  /// Whether it has ever been a residue, and so has lost its last digits.
  [[nodiscard]] bool was_residue() const { return entry_ && entry_->was_residue; }

  /// It is never to become a residue, as when only a part of it holds values.
  void keep_whole() const;

  /// Whole, wherever it is.
  [[nodiscard]] at::Tensor get() const;
  /// Whole, and there from now on.
  [[nodiscard]] at::Tensor on(at::Device device) const;
  /// The same values as get(), not to be written: a residue stays one.
  [[nodiscard]] at::Tensor read() const;

 private:
  friend class Memory;

  enum class State : std::uint8_t { kWhole, kResidue, kAway };
  /// Bytes, for each state but the last.
  using Totals = std::array<std::atomic<std::int64_t>, 2>;

  struct Entry {
    explicit Entry(at::Tensor flat)
        : whole(std::move(flat)), count(whole.numel()), dtype(whole.scalar_type()) {}
    ~Entry() { become(State::kAway); }
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;

    [[nodiscard]] std::int64_t whole_bytes() const {
      return count * static_cast<std::int64_t>(c10::elementSize(dtype));
    }
    [[nodiscard]] bool is_in_use() const;
    /// Undefined if that is gone, or has another size now.
    [[nodiscard]] at::Tensor real_values() const;
    void become(State next);

    at::Tensor whole;
    std::optional<Residue> residue;
    std::int64_t count;
    at::ScalarType dtype;
    std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> real;
    at::ScalarType real_dtype = at::kFloat;
    at::Device home = at::kCPU;         // of `real`
    std::optional<c10::Stream> stream;  // on which its memory was allocated
    bool was_residue = false;

    State state = State::kAway;
    std::shared_ptr<Totals> totals;  // of the device where it counts
    std::int64_t counted = 0;
    std::uint64_t last_use = 0;
  };

  [[nodiscard]] at::Device side_when_restored() const;
  [[nodiscard]] at::Tensor restored(at::Device device) const;

  std::shared_ptr<Entry> entry_;
};

}  // namespace freebench::perturb
