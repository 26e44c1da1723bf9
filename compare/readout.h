// Note [One read per step]
// Reading a number from an accelerator makes the host wait for all that it has queued. So numbers are left on
// the device, whatever depends on them is put off, and one transfer fetches them all when the step ends.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <unordered_map>
#include <variant>
#include <vector>

#include "compare/device/staging.h"

namespace freebench::compare {

/// A value, or the means to have it once its Readout was read.
template <class T>
class Lazy {
 public:
  Lazy() = default;
  Lazy(T value) : content_(std::move(value)) {}  // NOLINT(*-explicit-constructor)
  explicit Lazy(std::function<T()> fetch) : content_(std::move(fetch)) {}

  [[nodiscard]] bool is_ready() const { return content_.index() == 0; }
  const T& operator*() const {
    if (content_.index() == 1) content_ = std::get<1>(content_)();
    return std::get<0>(content_);
  }
  const T* operator->() const { return &**this; }

 private:
  mutable std::variant<T, std::function<T()>> content_;
};

/// Safe to use from several threads.
class Readout {
 public:
  using Target = std::shared_ptr<Numbers>;

  /// `send(readout, target)` queues numbers. `decode` makes a T of them: after read() or, if `readout` is
  /// null, now.
  template <class T, class Decode>
  static Lazy<T> collect(Readout* readout, c10::function_ref<void(Readout&, const Target&)> send,
                         Decode decode) {
    const auto target = std::make_shared<Numbers>();
    if (readout != nullptr) {
      send(*readout, target);
      return Lazy<T>([=]() -> T { return decode(checked(*target)); });
    }
    Readout own;
    own.is_for_one_ = true;
    send(own, target);
    own.read();
    return decode(checked(*target));
  }

  /// The same for the values that a tensor has now.
  template <class T, class Decode>
  static Lazy<T> fetch(Readout* readout, const at::Tensor& numbers, Decode decode) {
    const auto send = [&](Readout& to, const Target& target) { to.add_copy(numbers, target); };
    return collect<T>(readout, send, std::move(decode));
  }

  /// `numbers` must stay as they are.
  void add(const at::Tensor& numbers, const Target& target);
  /// Zeros for a kernel to add to, most often without a launch of their own.
  at::Tensor zeros(c10::Device device, std::int64_t count, at::ScalarType dtype);
  /// See Staging::add.
  void stage(const Staging::Kind& kind, std::span<const at::Tensor> sides, std::int64_t row_length,
             std::int64_t capacity, const Target& target);
  /// Runs `work`, which must write to nothing that it measures, and stages its tensors together.
  static void together(Readout* readout, c10::function_ref<void()> work);

  /// Within that: stages now what has been added, and lets go of it.
  void make_copies();

  /// Says that the device's current stream has work that will be looked at.
  void note_stream(c10::Device device);
  /// Makes each device's current stream wait for the others that were noted. The host does not wait.
  void join_streams();
  /// One transfer for each device.
  void read();
  /// The same, and it keeps nothing on a device.
  void release_memory();

 private:
  static std::span<const double> checked(const Numbers& numbers);
  void add_copy(const at::Tensor& numbers, const Target& target);
  void reduce(Staging& staging);

  std::recursive_mutex mutex_;
  std::vector<Delivery> waiting_;
  std::vector<Staging> stagings_;
  std::unordered_map<c10::Stream, std::vector<Delivery>> uncopied_;
  std::unordered_map<c10::Stream, at::Tensor> zeros_;  // the bytes that are left
  std::vector<c10::Stream> streams_;
  bool is_for_one_ = false;
};

}  // namespace freebench::compare
