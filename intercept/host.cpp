// What a C++ program gets without a Host of its own.
#include <freebench/host.h>

#include <charconv>
#include <cstdlib>
#include <iostream>
#include <stdexcept>

#include "common/attempt.h"
#include "intercept/graph.h"

namespace freebench {
namespace {
thread_local const Scope* innermost = nullptr;
}

Scope::Scope(std::string_view module, std::source_location where)
    : path_(innermost != nullptr && !innermost->path_.empty() ? innermost->path_ : ""),
      where_(where),
      outer_(innermost),
      in_backward_(intercept::running_node().has_value()) {
  if (!path_.empty() && !module.empty()) path_ += '.';
  path_ += module;
  innermost = this;
}

Scope::~Scope() { innermost = outer_; }

Location Host::locate() {
  if (innermost == nullptr) return {.awaits_backward = true};
  return {.file = innermost->where_.file_name(),
          .line = static_cast<int>(innermost->where_.line()),
          .module = innermost->path_,
          .awaits_backward = !innermost->in_backward_};
}

std::optional<int> Host::rank() {
  const char* value = std::getenv("RANK");
  const std::string_view text = value == nullptr ? "" : value;
  int rank = 0;
  if (std::from_chars(text.begin(), text.end(), rank).ec != std::errc() || rank < 0) return std::nullopt;
  return rank;
}

void set_interrupt_test(std::exception_ptr (*test)(const std::exception&)) { interrupt::test = test; }
void throw_interrupt() { interrupt::throw_kept(); }

void Host::stop(const std::string& message) { throw std::range_error(message); }

void Host::warn(const std::string& message) { print("freebench: warning: " + message + '\n'); }

void Host::print(const std::string& text) { std::cerr << text; }

}  // namespace freebench
