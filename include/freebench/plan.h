// A rescue plan: what to keep wide, or to lower. docs/rescue.md describes its file.
#pragma once

#include <freebench/export.h>

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

namespace freebench {

struct PlannedModule {
  std::string name;                  ///< its path, or "*" for the whole model
  std::string dtype = "float32";     ///< in which ordinary casts run it; the engine uses its twins' dtype
  std::vector<std::string> returns;  ///< the dtypes of its floating results; empty if unknown
  /// If there are any, only these run wide. Each is a place, such as "model.py:42", and the source there.
  std::vector<std::pair<std::string, std::string>> lines;
  bool stays_wide = false;  ///< its results are not cast back
};

/// Weights whose optimizer step is computed in float32.
struct PlannedUpdate {
  std::string name;                ///< a parameter's, in which `*` stands for any text
  std::string by = "compensated";  ///< how the result returns to the weight: or "wide", or "stochastic"
  std::vector<std::string> state;  ///< the optimizer's tensors that stay in float32, such as "exp_avg_sq"
};

struct LoweredModule {
  std::string name;
  std::string to;  ///< such as "float8_e4m3fn"; docs/quantization.md lists the formats
};

struct Plan {
  std::vector<PlannedModule> modules;
  std::vector<std::string> lines;  ///< such as "train.py:42"
  std::vector<LoweredModule> lowered;
  std::vector<PlannedUpdate> updates;
};

/// Throws std::invalid_argument with the line, the value and the way out.
FREEBENCH_API Plan load_plan(const std::filesystem::path& file);

/// Throws std::invalid_argument if its folder cannot be written.
FREEBENCH_API void save_plan(const Plan& plan, const std::filesystem::path& file);

}  // namespace freebench
