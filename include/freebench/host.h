// What the engine asks of the program around it. The Python front is one Host; C++ programs get the default.
#pragma once

#include <freebench/export.h>

#include <optional>
#include <source_location>
#include <string>
#include <string_view>

namespace freebench {

/// Where the calling thread is in the user's program. The views must last until that thread's next locate().
struct Location {
  std::string_view file;
  int line = 0;
  std::string_view module;
  /// If a backward pass is running: this is only where the program waits for it, not code that it calls.
  bool awaits_backward = false;
};

class FREEBENCH_API Host {
 public:
  virtual ~Host() = default;

  /// By default, the innermost Scope.
  virtual Location locate();

  /// The rank in a distributed job, or nothing outside one. By default, the environment variable RANK.
  virtual std::optional<int> rank();

  /// Both write to standard error by default. Neither may throw.
  virtual void warn(const std::string& message);
  virtual void print(const std::string& text);
};

/// Names a stretch of a C++ program. Findings within it carry its line, and the names of the enclosing
/// scopes, joined by dots, as their module.
class FREEBENCH_API Scope {
 public:
  explicit Scope(std::string_view module, std::source_location where = std::source_location::current());
  ~Scope();
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

 private:
  friend class Host;
  std::string path_;
  std::source_location where_;
  const Scope* outer_;
  bool in_backward_;
};

}  // namespace freebench
