// What a run found, as data. docs/report.md describes each field.
#pragma once

#include <freebench/export.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace freebench {

/// A call on an error's way.
struct PathStep {
  std::string role;  ///< "origin", "flipped", "grew", "became NaN" or "first run"
  std::string api;
  std::string module;
  std::string file;
  int line = 0;
};

/// One of the Python calls that led to a line.
struct Frame {
  std::string file;
  int line = 0;
  std::string function;
};

/// One fault: an operator at a source line, in however many modules. It describes the worst call.
struct Finding {
  std::string kind;
  std::string severity;
  std::string api;  ///< such as "aten.linear.3.forward"
  std::string stage;
  std::string module;
  std::string file;
  int line = 0;
  double error = 0;        ///< relative; infinite for a NaN or an infinity
  double limit = 0;        ///< the error that would still have passed
  std::int64_t count = 0;  ///< how often the site was flagged
  std::int64_t step = 0;   ///< the first step in which it was
  int rank = 0;
  std::string dtype;
  std::vector<std::int64_t> shape;
  std::string input;  ///< in a vjp: the argument whose gradient is unstable
  std::string layer;  ///< the value of `perturb` that found it
  std::string evidence;
  std::string advice;
  std::vector<PathStep> path;
  std::vector<std::string> reached;  ///< such as "loss", "gradient", "weight"
  bool wide_run_shares_it = false;   ///< so precision cannot mend it
  std::string reproducer;            ///< a path within `out`; empty if it has none
  std::vector<Frame> stack;          ///< from the program's script down to `line`
  std::string batch;  ///< a path within `out`, of the model's inputs and the generators' states; or empty
  std::vector<std::string> modules;  ///< all in which the line has this fault; `module` is the worst
  std::string package;               ///< such as "transformers 5.27.0", if `file` belongs to an installed one
  std::string workaround;            ///< then, what its user can do without editing it
};

/// What one site, in forward and backward together, adds to a step's error.
struct ErrorShare {
  std::string file;
  int line = 0;
  std::string module;
  std::string api;  ///< of its call that added the most, like the next
  std::string stage;
  double share = 0;  ///< from 0 to 1
};

/// How far one step is from the wide run, in relative L2 distances. Each is absent if the step had no such
/// thing.
struct Accuracy {
  std::int64_t step = 0;
  int rank = 0;
  std::optional<double> loss_error;
  std::optional<double> gradient_error;  ///< of all parameters' gradients as one vector
  std::optional<double> output_error;
  std::string parameter;  ///< whose own gradient is furthest off
  std::optional<double> parameter_error;
  std::vector<ErrorShare> shares;        ///< of the gradient's error, or else of the output's; largest first
  double from_branches = 0;              ///< the share of ReLUs and maxima that fell the other way
  std::vector<std::string> lower_bound;  ///< what the wide run could not follow, so that errors may be larger
  double tolerance = 0;                  ///< the error that is ordinary for the step's dtype
  std::string wide_dtype;
  /// How far one rounding of the weights and inputs moves the gradient, or else the output.
  std::optional<double> floor;
  std::optional<double> bias;         ///< as Harm had it after this step
  std::optional<double> lost_update;  ///< the share of the weights' update that rounding dropped
};

/// Whether the errors will cost the training anything. Of several ranks, that of the worst.
struct Harm {
  std::string verdict = "unknown";  ///< or "harmless", or "harmful"
  /// The parts of the gradient's error that average out over the steps and that do not, as shares of it.
  double noise = 0;
  double bias = 0;
  double lost_update = 0;
  double cost = 0;  ///< what they are forecast to add to the loss, as a share of the least that is harmful
  std::int64_t steps = 0;          ///< on which it rests
  std::int64_t steps_needed = 0;   ///< how many more, if those would end an "unknown"
  std::string reason;              ///< the verdict in a sentence
  std::vector<ErrorShare> shares;  ///< of the bias, if that is harmful; largest first
};

/// seen = checked + all skipped + all failed.
struct Coverage {
  std::int64_t seen = 0;
  std::int64_t checked = 0;
  std::map<std::string, std::int64_t> skipped;  ///< by reason
  std::map<std::string, std::int64_t> failed;   ///< by operator and error
  std::int64_t twins_dropped = 0;               ///< to stay within the memory limit
  std::map<std::string, std::int64_t> unseen;   ///< steps, graphs and processes whose calls are not in `seen`
  std::int64_t scanned = 0;  ///< calls whose results catch_nan has read, whatever else became of them
};

/// What the option `budget` bought. All are 0 without one.
struct Sampling {
  double budget = 0;
  double spent = 0;  ///< the time that checking added, as a share of the plain time
  std::int64_t full_steps = 0;
  std::int64_t partial_steps = 0;  ///< in which only suspicious sites were checked
};

/// The most that the shadow has held at one time, in bytes. Of several ranks, that of the one with the most.
struct MemoryUse {
  std::int64_t limit = 0;      ///< on the job's device; the largest that it has been
  std::int64_t on_device = 0;  ///< without the temporaries of the call in progress
  std::int64_t on_host = 0;
  std::int64_t on_disk = 0;
};

/// Totals for one operator, stage, dtype and layer.
struct ApiTotals {
  std::string api;  ///< such as "aten.linear"
  std::string stage;
  std::string dtype;
  std::string layer;
  int rank = 0;
  std::int64_t calls = 0;  ///< of the operator in this stage, in any dtype
  std::int64_t checked = 0;
  std::int64_t flagged = 0;
  std::int64_t fixed = 0;  ///< calls whose results were substituted
  double moved = 0;        ///< the most that one of those moved, relative to its size
  double median_error = 0;
  double p99_error = 0;
  double worst_error = 0;
  double amplification =
      0;  ///< the most by which it multiplied what came in: an error, a perturbation, or one rounding
  double bias = 0;       ///< the mean of <a - r, r> / <r, r>: negative where results are too small
  double overflow = 0;   ///< its largest value, as a share of the largest that the dtype holds
  double underflow = 0;  ///< the largest share of a result's values below the dtype's normal range
};

struct ModuleTotals {
  std::string module;
  std::string stage;
  int rank = 0;
  std::int64_t checked = 0;
  double median_error = 0;
  double worst_error = 0;
};

/// Totals for one step or, in a long run, for several.
struct StepTotals {
  std::int64_t first_step = 0;
  std::int64_t last_step = 0;
  int rank = 0;
  std::int64_t checked = 0;
  double median_error = 0;
  double worst_error = 0;
};

/// What handler "preheat" has learnt of one operator, stage and dtype.
struct LearntLimit {
  std::string api;
  std::string stage;
  std::string dtype;
  double limit = 0;  ///< the largest ratio that passes
  bool frozen = false;
};

/// What `same` or `isolated` found.
struct Agreement {
  std::string verdict;       ///< empty in any other report
  double distance = 0;       ///< relative, of the result that is furthest apart
  double wide_distance = 0;  ///< the same of the twins
  std::vector<std::string> remarks;
};

struct Report {
  int format = 1;
  bool complete = false;  ///< the run has ended
  std::string handler;
  int rank = 0;
  std::int64_t steps = 0;         ///< steps that ended
  std::string dtype;              ///< the coarsest that a checked call computed in
  std::vector<Finding> findings;  ///< worst first
  std::vector<Finding> notes;     ///< errors that are no alarm; `advice` says why
  Coverage coverage;
  Sampling sampling;
  std::vector<ApiTotals> apis;
  std::vector<ModuleTotals> modules;  ///< in the order of their first calls
  std::vector<StepTotals> timeline;
  std::vector<LearntLimit> limits;
  std::vector<std::string> warnings;
  int local_ranks = 0;              ///< of its job, on its machine; 0 if that is not known
  std::vector<std::string> merged;  ///< the folders whose reports it merges; empty for one process's
  std::vector<std::string> gaps;    ///< which processes left no report, or no complete one
  std::vector<Accuracy> accuracy;   ///< one for each step that the shadow checked
  std::string headline;  ///< how wrong the worst of them is, in a sentence; if it is empty, to_json writes it
  Agreement agreement;
  MemoryUse memory;
  Harm harm;
};

/// The text of report.json.
FREEBENCH_API std::string to_json(const Report& report);

/// Reads a report.json, or a run's folder with its ranks merged. Throws std::invalid_argument, saying whether
/// the file is truncated, foreign or newer.
FREEBENCH_API Report read_report(const std::filesystem::path& path);

/// Brings the report.json files of a run's folder up to date with their journals, and merges those of several
/// processes into the folder's own. A process that is still running is waited for up to `seconds`, and then
/// left alone. Throws as read_report does, or std::system_error.
FREEBENCH_API void update_reports(const std::filesystem::path& folder, double seconds = 0);

/// Moves the files of earlier runs aside, as a session of this rank would. Returns where that would write:
/// `out`, or a folder within it if another run is still writing there. Throws std::invalid_argument.
FREEBENCH_API std::filesystem::path prepare_out(const std::filesystem::path& out,
                                                std::optional<int> rank = {});

/// Writes apis.csv, modules.csv and steps.csv. Throws std::system_error.
FREEBENCH_API void write_tables(const Report& report, const std::filesystem::path& folder);

/// A few lines for a terminal.
FREEBENCH_API std::string summary(const Report& report);

}  // namespace freebench
