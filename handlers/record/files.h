// The files of a record, in msprobe's layout. docs/record.md describes them.
#pragma once

#include <freebench/host.h>
#include <freebench/options.h>

#include <fstream>
#include <map>
#include <mutex>

#include "compare/deferred_queue.h"
#include "handlers/record/json.h"
#include "report/output_folder.h"

namespace freebench::record {

struct Entry {
  std::string name;
  Json value;
  std::string parent;  ///< the call of the module around it, if that is recorded
  const CallStack* stack = nullptr;
  bool is_saved = false;  ///< it belongs in debug.json
};

/// A JSON object that grows by its members, and is whole after each flush().
class GrowingFile {
 public:
  /// The members go into the object, `depth` deep, with which `empty` ends. Each throws std::system_error.
  GrowingFile(const std::filesystem::path& path, const Json& empty, std::size_t depth);
  void add(const std::string& name, Json value);
  void flush();

 private:
  void check() const;

  std::ofstream stream_;
  std::string tail_;
  bool is_empty_ = true;
};

/// Safe to use from several threads; call it within an InternalOpsGuard.
class Files {
 public:
  Files(const Options& options, OutputFolder& output, compare::DeferredQueue& queue, ReportBuilder& report,
        bool is_mindspore)
      : is_mindspore(is_mindspore),
        options_(options),
        output_(output),
        queue_(queue),
        report_(report),
        room_(options.record_size.bytes) {}

  const bool is_mindspore;

  /// Once it has reached its size, or cannot be written, nothing more is to be added.
  [[nodiscard]] bool is_full() const { return is_full_; }

  /// If so, statistics must be ready when their entry is added.
  [[nodiscard]] bool keeps_only_overflows() const { return options_.overflow_nums.value != 0; }

  /// Enters it in the report.
  void add(Entry entry, std::int64_t step);
  /// Returns the name of its file; empty if it has none.
  std::string add_tensor(const at::Tensor& tensor, const std::string& name, std::int64_t step);

  /// After the queue has been flushed. With `close`, the next entry begins another step's files.
  void flush(bool close);

 private:
  /// Throws std::system_error if the user has files there with the names of a record's.
  std::filesystem::path folder_of(std::int64_t step);
  void write(Entry entry, std::int64_t step);
  bool write_tensor(const at::Tensor& own, const std::string& file, std::int64_t step);
  /// Writes or drops the tensors that are held for an entry.
  void release_tensors(Json& value, bool writes, std::int64_t step);
  [[nodiscard]] Json head() const;

  const Options& options_;
  OutputFolder& output_;
  compare::DeferredQueue& queue_;
  ReportBuilder& report_;
  std::atomic<std::int64_t> room_;
  std::atomic<std::int64_t> long_names_ = 0;
  std::atomic<bool> is_full_ = false;
  std::atomic<std::int64_t> overflows_ = 0;
  std::mutex begun_mutex_;
  std::filesystem::path begun_;
  std::mutex mutex_;
  std::map<std::string, at::Tensor> held_;  // by file, until it is known whether their call has overflowed
  std::optional<std::filesystem::path> folder_;
  std::optional<GrowingFile> dump_, construct_, debug_;
  std::map<const CallStack*, std::size_t> stack_numbers_;
  std::vector<std::pair<const CallStack*, Json>> stacks_;  // with the names of their calls
};

}  // namespace freebench::record
