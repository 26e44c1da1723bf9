// Note [An update is checked on a sample]
// An optimizer works value by value, on several times the model's size. For such calls a small tensor stands
// in for each large one: it holds the program's own values from fixed positions, and it alone has a twin. A
// range of a flat buffer gets one too, also when a gradient that was handed over is stored there. Everything
// else takes a stand-in for an ordinary tensor.
#pragma once

#include <map>

#include "perturb/checked_call.h"

namespace freebench::perturb {

class Shadow;

/// Use it within Shadow::exclusively.
class Samples {
 public:
  /// What one call's stand-ins stand for.
  struct Taken {
    std::vector<at::Tensor> originals;  ///< one for each operand; undefined where it is itself
    std::vector<at::Tensor> layouts;    ///< one for each item of its lists: any of its originals
  };
  /// A tensor that sampled calls have written in this step.
  struct Written {
    at::Tensor stand_in;
    compare::Lazy<bool> was_finite;
    compare::Lazy<bool> is_finite;
  };

  explicit Samples(Shadow& shadow) : shadow_(shadow) {}

  void backward_ended() { is_after_backward_ = true; }
  /// Before the twins are gathered. If the call is part of an update, its large operands are replaced.
  Taken replace_operands(CheckedCall& checked);
  /// After the real call. Throws Skipped.
  void replace_results(const Taken& taken, CheckedCall& checked);
  /// The tensor is written by other than a sampled call.
  void forget(const at::Tensor& tensor);
  /// Whether its error is known only from a sample.
  [[nodiscard]] bool is_sampled(const at::Tensor& tensor);
  /// That of the tensor which this stands in for, if it does.
  [[nodiscard]] at::IntArrayRef shape_of(const at::Tensor& tensor) const;

  void clear();

  /// Before the step is judged. It reads each of them whole, since a single value may have overflowed.
  std::vector<Written> end_step();

  bool is_on = true;

 private:
  /// A storage, and the first and the end of the bytes in it.
  using Range = std::tuple<const c10::StorageImpl*, std::int64_t, std::int64_t>;
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    at::Tensor stand_in;
    std::optional<compare::Lazy<bool>> was_finite;  // from its first write on
    bool is_written = false;
  };

  static Range range_of(const at::Tensor& tensor);
  [[nodiscard]] bool stores_gradient(const intercept::Replay& replay) const;
  bool is_part_of_update(const CheckedCall& checked);
  [[nodiscard]] bool begins_update(const at::Tensor& tensor) const;
  Entry& copy_from(const at::Tensor& tensor);
  at::Tensor stand_in_for(const intercept::Operand& operand);
  void drop_twins_within(const at::Tensor& tensor, const Entry* except);

  Shadow& shadow_;
  std::map<Range, Entry> entries_;  // they last as long as their tensors, which identifies state across steps
  std::unordered_map<const c10::StorageImpl*, at::DimVector> shapes_;  // by stand-in
  bool is_after_backward_ = false;
  bool is_updating_ = false;
  bool has_twins_ = false;  // or has had
};

}  // namespace freebench::perturb
