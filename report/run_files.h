// Which of the files under `out` are a run's. See Note [Whose file is it].
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace freebench {

/// Those that freebench writes into the folder of a record's step, beside the tensors.
inline constexpr const char* kRecordFiles = "@(dump|debug|stack|construct).json";

/// Whether those are a record's. msprobe's count too, since its interface puts both into one place.
bool is_record(const std::filesystem::path& folder);

/// The extended glob of the reproducers of some ranks.
std::string reproducers_of(const std::string& ranks);

/// The report that freebench wrote into the folder last, if there is one.
std::filesystem::path report_in(const std::filesystem::path& folder);
bool has_report(const std::filesystem::path& folder);

/// What each checked step has changed since the report was saved, a line for each. It exists, and is locked,
/// while its run lasts. Its name is journal.jsonl, unless the user has a file of that name.
std::filesystem::path journal_in(const std::filesystem::path& folder, bool is_beside_report = false);
/// Whether the file holds what a journal does, or nothing.
bool is_journal(const std::filesystem::path& file);

/// A report that came without its ledger, as a copy or from an earlier release, is entered there with its
/// tables and its page.
void adopt_report(const std::filesystem::path& folder);

/// What the last run has left of a process, and what is unchanged of that. `rank` is empty outside a job. It
/// removes the drafts, so that run must be over.
std::vector<std::filesystem::path> files_of_process(const std::filesystem::path& root,
                                                    const std::string& rank);

}  // namespace freebench
