// Reads msprobe's config.json. docs/msprobe.md lists the differences.
#pragma once

#include <freebench/export.h>
#include <freebench/gradient_monitor.h>
#include <freebench/options.h>

#include <array>
#include <filesystem>
#include <optional>
#include <variant>

namespace freebench {

/// Whether the file has msprobe's keys rather than freebench's.
FREEBENCH_API bool is_msprobe_config(const std::filesystem::path& file);

/// MonitorOptions for the task grad_probe, and Options for the others; `out` is the dump_path. A `task` that
/// is given overrides the file's. Without a file, the task has its defaults. Throws as load_options does.
FREEBENCH_API std::variant<Options, MonitorOptions> load_msprobe_config(
    const std::optional<std::filesystem::path>& file, const std::optional<std::string>& task = {});

/// The white_list and the black_list of the section run_ut or acc_check.
FREEBENCH_API std::array<std::vector<std::string>, 2> load_msprobe_lists(const std::filesystem::path& file);

/// From now on, and for good, every dropout rate that this thread passes to an operator is taken as zero.
FREEBENCH_API void remove_dropout();

}  // namespace freebench
