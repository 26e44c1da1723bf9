// The values that a program's input may take, as far as one example of it tells.
#pragma once

#include <ATen/core/Tensor.h>

namespace freebench::perturb {

class Domain {
 public:
  /// Values may become `reach` times the largest of `given`.
  Domain(const at::Tensor& given, double reach);

  /// Offsets and positions mean something only as a whole.
  [[nodiscard]] bool is_fixed() const { return is_fixed_; }
  /// Ids and masks take only values that occur.
  [[nodiscard]] bool is_discrete() const { return members_.defined(); }
  [[nodiscard]] double low() const { return low_; }
  [[nodiscard]] double high() const { return high_; }
  [[nodiscard]] double reach() const { return reach_; }

  /// A legal tensor near these values, which are float64 on the host. It has the given one's dtype and
  /// device.
  [[nodiscard]] at::Tensor nearest(const at::Tensor& values) const;

 private:
  /// What all vectors along the last dimension, or all matrices, have in common.
  enum class Form : std::uint8_t { kFree, kSumsToOne, kLogarithmsOfThat, kUnitLength, kSymmetric };

  [[nodiscard]] Form form_of_given() const;
  [[nodiscard]] at::Tensor in_form(const at::Tensor& values) const;

  at::TensorOptions options_;
  at::Tensor given_;
  at::Tensor members_;  // rising
  at::Tensor masked_;   // where it holds an infinity, a NaN or the end of its dtype's range
  double reach_;
  double low_ = 0;
  double high_ = 0;
  Form form_ = Form::kFree;
  bool is_fixed_ = false;
};

/// A dense copy.
at::Tensor in_float64_on_host(const at::Tensor& tensor);

}  // namespace freebench::perturb
