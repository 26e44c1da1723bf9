// The numbers behind the comparison of two records. docs/record.md has the rules.
#pragma once

#include <ATen/core/Tensor.h>
#include <freebench/export.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace freebench {

struct TensorStatistics {
  double max = 0;
  double min = 0;
  double mean = 0;
  double norm = 0;
};

struct Difference {
  double error = 0;    ///< relative; infinite where the two differ in a NaN or an infinity
  bool fails = false;  ///< by msprobe's rule
  std::map<std::string, double> measures;  ///< msprobe's, under its names
};

/// `b` is the reference. Both are real tensors of one shape; otherwise it throws std::invalid_argument.
FREEBENCH_API Difference difference(const at::Tensor& a, const at::Tensor& b);
/// For two tensors of `count` values. The error is a lower bound: different values can have equal statistics.
FREEBENCH_API Difference difference(const TensorStatistics& a, const TensorStatistics& b, std::int64_t count);

/// Follows the paired calls of two runs in order, and tells where an error is new.
class FREEBENCH_API Divergence {
 public:
  enum class Event : std::uint8_t {
    kNone,
    kArises,  ///< the call's inputs agree, and its outputs do not
    kEnters,  ///< an input differs by far more than any value before it did
  };

  /// Takes the largest errors among a call's inputs and among its outputs, and their dtypes, such as
  /// "float16".
  Event judge(double inputs, double outputs, const std::vector<std::string>& dtypes);

 private:
  double largest_ = 0;
};

/// Reads a YAML or JSON map from module paths in one run to those in the other. Throws as load_options does.
FREEBENCH_API std::vector<std::pair<std::string, std::string>> load_renames(
    const std::filesystem::path& file);

}  // namespace freebench
