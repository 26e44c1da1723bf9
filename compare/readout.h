// Note [One read per step]
// Reading a number from an accelerator makes the host wait for all that it has queued. So numbers are left on
// the device, whatever depends on them is put off, and one transfer fetches them all when the step ends.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <variant>
#include <vector>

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
  /// `decode` makes a T of the tensor's values: after read() or, if `readout` is null, now.
  template <class T, class Decode>
  static Lazy<T> fetch(Readout* readout, const at::Tensor& numbers, Decode decode) {
    Readout own;
    const auto values = (readout != nullptr ? readout : &own)->add(numbers);
    if (readout != nullptr) return Lazy<T>([=]() -> T { return decode(checked(*values)); });
    own.read();
    return decode(checked(*values));
  }

  /// One transfer for each device.
  void read();

 private:
  using Values = std::optional<std::vector<double>>;

  std::shared_ptr<const Values> add(const at::Tensor& numbers);
  static std::span<const double> checked(const Values& values);

  std::mutex mutex_;
  std::vector<std::pair<at::Tensor, std::shared_ptr<Values>>> waiting_;
};

}  // namespace freebench::compare
