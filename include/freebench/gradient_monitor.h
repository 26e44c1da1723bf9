// Summaries of a model's gradients, step by step, and the comparison of two runs. docs/gradients.md has the
// files.
#pragma once

#include <ATen/core/Tensor.h>
#include <freebench/export.h>
#include <freebench/options.h>

#include <atomic>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace freebench {

struct MonitorOptions {
  std::string level = "L1";              ///< L0: checksums. L1: directions. L2: directions and intervals.
  std::vector<std::string> parameters;   ///< names or globs; empty means all
  std::vector<double> bounds{-1, 0, 1};  ///< of the intervals, rising
  std::vector<Range> steps;
  std::vector<Range> ranks;
  std::string out = "freebench-out";
  std::string tensorboard;  ///< as in Options
};

/// As their namesakes for Options.
FREEBENCH_API void validate(const MonitorOptions& options);
FREEBENCH_API void set_option(MonitorOptions& options, std::string_view name, std::string_view value);

class FREEBENCH_API GradientMonitor {
 public:
  using Gradients = std::vector<std::pair<std::string, at::Tensor>>;

  /// Throws std::invalid_argument for a bad option or an `out` that cannot be written.
  explicit GradientMonitor(MonitorOptions options = {});

  /// Writes the files of one step. Undefined gradients are passed over. It does not throw: it returns a
  /// sentence for each thing that it could not do.
  [[nodiscard]] std::vector<std::string> record(const Gradients& gradients, std::int64_t step,
                                                int rank = 0) const;
  /// The same. It adds each gradient's norm to `scalars`, and the norm and the largest value of them all.
  [[nodiscard]] std::vector<std::string> record(const Gradients& gradients, std::int64_t step, int rank,
                                                std::map<std::string, double>& scalars) const;

 private:
  MonitorOptions options_;
  std::shared_ptr<std::atomic<bool>> has_begun_ = std::make_shared<std::atomic<bool>>();
};

/// The share of gradient elements whose signs agree between two runs of one rank.
struct Similarities {
  std::vector<std::int64_t> steps;
  std::vector<std::pair<std::string, std::vector<double>>>
      parameters;  ///< per step; NaN where a run lacks it
  std::vector<double> overall;
  /// The first step that starts below 0.97, or falls by more than 0.03.
  std::optional<std::int64_t> first_suspect_step;
};

/// Compares the ranks and steps that two monitors' folders share, and writes `out`/rank{R}/similarities.csv.
/// Throws std::invalid_argument if they share no directions, or a file is damaged.
FREEBENCH_API std::map<int, Similarities> compare_gradients(const std::filesystem::path& first,
                                                            const std::filesystem::path& second,
                                                            const std::filesystem::path& out);

}  // namespace freebench
