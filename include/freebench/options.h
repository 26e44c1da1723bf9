// What to watch and how. docs/options.md describes each option.
#pragma once

#include <freebench/export.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace freebench {

/// The integers from `first` to `last`, both included. `{4, 6}` is 4 to 6, and `3` is 3 alone.
struct Range {
  Range(std::int64_t only) : first(only), last(only) {}  // NOLINT(*-explicit-constructor)
  Range(std::int64_t from, std::int64_t to) : first(from), last(to) {}
  bool operator==(const Range&) const = default;

  std::int64_t first;
  std::int64_t last;
};

/// The relative error that passes for the operators that `ops`, a name or a glob, matches.
struct Tolerance {
  std::string ops = "*";
  double error = 0;
};

struct Size {
  std::int64_t bytes = 0;
};

/// -1 means no limit.
struct Count {
  std::int64_t value = 0;
};

/// Such as 0.05 for 5%.
struct Share {
  double value = 0;
};

struct Options {
  std::string perturb = "shadow";  ///< or several layers, separated by commas
  std::string handler = "check";
  std::string stage = "both";
  std::string criterion = "calibrated";
  std::vector<std::string> ops;      ///< names or globs; empty means all
  std::vector<std::string> modules;  ///< paths or globs; empty means all
  std::vector<std::string> lines;    ///< such as "model.py:42-45"; they add to `modules`
  std::vector<Range> steps;          ///< empty means all
  std::vector<Range> ranks;          ///< empty means all
  std::string out = "freebench-out";
  bool quiet = false;
  std::vector<Tolerance>
      tolerance;  ///< the first that matches holds, and "*" last; otherwise it follows the dtype
  std::vector<std::string> ignore;  ///< known findings, such as "model.py:42"
  std::string twin_dtype = "auto";
  Size twin_memory;  ///< 0 has it chosen by what the job leaves free
  Size reproducer_size{256 << 20};
  bool save_on_host = false;
  std::int64_t preheat_steps = 15;
  std::int64_t preheat_samples = 20;
  std::string limits;  ///< the path of a report.json
  std::string plan;    ///< the path of a rescue plan; it stands for handler "fix" with its modules and lines
  Share budget;        ///< the time that checking may add; 0 means no limit
  bool eager = false;  ///< for the Python front: torch.compile is off while it watches

  // For handler "record".
  std::string record = "statistics";
  std::string level = "L1";
  std::string sides = "both";
  std::vector<std::string> between;  ///< two names of calls or modules; empty means all
  Size record_size{std::int64_t{10} << 30};

  bool explain = false;  ///< split the error of every checked step among its sites

  bool catch_nan = false;    ///< scan every step's results for NaNs and infinities
  bool stop_on_nan = false;  ///< that, and call Host::stop before the optimizer spoils the weights
  std::string tensorboard;   ///< for the Python front: a folder for the figures of each step
  /// For handler "record": keep only so many calls, of those with a NaN or an infinity. -1 is all of those,
  /// and 0 is every call.
  Count overflow_nums;
  std::vector<std::string>
      tensor_list;  ///< for handler "record": calls whose names hold one keep their tensors

  bool trace = false;  ///< keep what another run can be compared with; only the Python front can
  bool fuzz = false;   ///< also try the model on altered batches; only the Python front can
};

// Each function below throws std::invalid_argument with the setting, its value and the way out.

/// Reads a YAML or JSON file. What it does not mention keeps its default.
FREEBENCH_API Options load_options(const std::filesystem::path& file);

/// Whether the file holds nothing but white space and comments.
FREEBENCH_API bool is_empty_config(const std::filesystem::path& file);

/// Sets one option from its value in YAML or JSON, such as `set_option(options, "steps", "[0, 4-6]")`.
FREEBENCH_API void set_option(Options& options, std::string_view name, std::string_view value);

/// Checks every value, and that the values go together.
FREEBENCH_API void validate(const Options& options);

struct OptionHelp {
  std::string name;
  std::string text;
  bool is_switch;
};

/// One entry per option, for a command line's help.
FREEBENCH_API std::vector<OptionHelp> option_help();

}  // namespace freebench
