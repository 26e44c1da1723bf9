// Note [Measuring in batches]
// In ATen operations, one measurement takes some forty launches. So a tensor is only copied into a staging
// buffer, in whole blocks, and those launches serve all that the buffer holds. A large tensor goes through it
// in pieces.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <memory>
#include <span>
#include <vector>

#include "compare/device/copies.h"
#include "compare/elements.h"

namespace freebench::compare {

/// Numbers on their way from a device.
struct Numbers {
  std::vector<double> values;
  int missing_parts = 0;
};

/// A tensor on a device, and whose its consecutive numbers are.
struct Delivery {
  at::Tensor numbers;
  std::vector<std::pair<std::shared_ptr<Numbers>, std::int64_t>> parts;
};

/// What has been staged: [sides, blocks, block], and for each block the row of results that it adds to.
struct Staged {
  at::Tensor values;
  std::vector<std::int64_t> rows;
  PairWanted wanted;
};

struct Reduction {
  std::int64_t block;
  std::int64_t bytes_per_element;  ///< staged and temporary
  /// Returns [rows, numbers]. It may write into the values.
  at::Tensor (*reduce)(const Staged&);

  /// How many elements are staged at once, for a tensor of this size to need no more again.
  [[nodiscard]] std::int64_t capacity(std::int64_t bytes) const;
};

/// The staging buffer of one reduction on one stream.
class Staging {
 public:
  struct Kind {
    const Reduction* reduction;
    c10::Stream stream;
    at::ScalarType dtype;
    PairWanted wanted;

    bool operator==(const Kind& other) const;
  };

  explicit Staging(const Kind& given) : kind(given) {}

  [[nodiscard]] bool has_room_for(std::int64_t elements) const;
  /// `sides` have one shape. Each `row_length` of their elements, a multiple of the block, give one row. An
  /// empty buffer is made with `capacity`.
  void add(std::span<const at::Tensor> sides, std::int64_t row_length, std::int64_t capacity,
           std::shared_ptr<Numbers> into);
  /// add() only notes the copies, so that one launch can make many.
  void copy();
  /// Empties the buffer. The numbers are undefined if it was empty.
  Delivery reduce();

  Kind kind;

 private:
  at::Tensor buffer_;
  std::vector<std::int64_t> rows_;
  Copies copies_;
  Delivery delivery_;  // with counts of rows
};

/// A small tensor of host values on a device, without waiting for it.
at::Tensor upload(std::span<const std::int64_t> values, c10::Device device);

}  // namespace freebench::compare
