// Keeps the reproducers of a run within their bounds, and writes them.
#pragma once

#include <freebench/options.h>

#include <filesystem>
#include <mutex>
#include <set>
#include <tuple>

#include "common/source.h"
#include "handlers/call_snapshot.h"
#include "report/output_folder.h"

namespace freebench::handlers {

/// Safe to use from several threads.
class Reproducers {
 public:
  Reproducers(const Options& options, OutputFolder& output)
      : options_(options), output_(output), bytes_left_(options.reproducer_size.bytes) {}

  /// Null if the call's line has a reproducer, or the bounds leave no room for one. It never throws.
  std::shared_ptr<const CallSnapshot> record(const Label& label, const intercept::Replay& replay,
                                             std::span<const at::Tensor> cotangents = {});

  /// `write` is called once, and returns whether it has written a script. Returns its path as write() does.
  std::string write_script(const Label& label, c10::function_ref<bool(const ScriptPlace&)> write);

  /// Returns the file's path within `out`, or nothing if there is none.
  std::string write(const Label& label, const Verdict& verdict);

  /// Writes a file of a step's, if there is room. `content` is asked only then. Returns its path as write()
  /// does.
  std::string write_batch(std::int64_t step, std::int64_t bytes, c10::function_ref<std::string()> content);

 private:
  using Site = std::tuple<const std::string*, Stage, std::string_view, int, std::string_view>;
  static Site site_of(const Label& label) {
    return {label.op, label.stage, label.place->file, label.place->line, label.layer};
  }

  /// A path within `out` that no file has yet, without its suffix.
  [[nodiscard]] std::string stem_of(const std::string& name) const;
  [[nodiscard]] std::string stem_of(const Label& label) const;
  /// On the disk, since all processes of a run share the bound.
  void count_bytes();
  /// Returns the path, or nothing if there is no room.
  std::string store(const std::string& stem, const std::string& content);

  const Options& options_;
  OutputFolder& output_;
  std::mutex mutex_;
  std::int64_t bytes_left_;
  std::set<Site> written_;
  std::set<std::int64_t> batches_;                       // by step
  std::vector<std::weak_ptr<const CallSnapshot>> held_;  // until their step is judged
};

}  // namespace freebench::handlers
