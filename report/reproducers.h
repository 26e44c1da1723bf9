// Keeps the reproducers of a run within their bounds, and writes them.
#pragma once

#include <freebench/options.h>

#include <filesystem>
#include <mutex>
#include <set>
#include <tuple>

#include "report/destination.h"
#include "report/recording.h"

namespace freebench {

/// Safe to use from several threads.
class Reproducers {
 public:
  Reproducers(const Options& options, const Destination& destination)
      : options_(options), destination_(destination), bytes_left_(options.reproducer_size.bytes) {}

  /// Null if the call's line has a reproducer, or the bounds leave no room for one. It never throws.
  std::shared_ptr<const Recording> record(const Label& label, const intercept::Replay& replay,
                                          std::span<const at::Tensor> cotangents = {});

  /// Returns the file's path within `out`, or nothing if there is none. Throws std::system_error.
  std::string write(const Label& label, const Verdict& verdict, int rank);

 private:
  using Site = std::tuple<const std::string*, Stage, std::string_view, int, std::string_view>;
  static Site site_of(const Label& label) {
    return {label.op, label.stage, label.place->file, label.place->line, label.layer};
  }

  const Options& options_;
  const Destination& destination_;
  std::mutex mutex_;
  std::int64_t bytes_left_;
  std::set<Site> written_;
  std::vector<std::weak_ptr<const Recording>> held_;  // until their step is judged
};

}  // namespace freebench
