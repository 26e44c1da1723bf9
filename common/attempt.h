// Note [freebench never takes the training down]
// Everything that freebench does within the program's calls runs inside attempt(). Only the real operator
// runs outside it, so only the program's own exceptions reach the program.
#pragma once

#include <cxxabi.h>

#include <atomic>
#include <exception>
#include <string>
#include <utility>

#include "common/skip.h"

namespace freebench {

/// Note [Interrupts are the program's]
/// Ctrl-C may arrive within a second run. It is kept while freebench finishes with the call, and then thrown.
namespace interrupt {
inline std::atomic<std::exception_ptr (*)(const std::exception&)> test = nullptr;
inline thread_local std::exception_ptr kept;

/// For the exception that is being handled. Returns whether it is an interrupt.
inline bool keep(const std::exception& error) {
  std::exception_ptr found = test == nullptr ? nullptr : test.load()(error);
  if (found && !kept) kept = found;
  return found != nullptr;
}

inline void throw_kept() {
  if (kept) std::rethrow_exception(std::exchange(kept, nullptr));
}
}  // namespace interrupt

/// Counts the calls that were not checked.
class SkipCounter {
 public:
  virtual ~SkipCounter() = default;
  virtual void skipped(Skip reason) = 0;
  /// freebench's own failure.
  virtual void failed(const std::string& op, std::string_view what) = 0;
};

/// Runs `work`. If it throws, counts the call of `op` as skipped or failed and returns false.
bool attempt(SkipCounter& counter, const std::string& op, const auto& work) {
  try {
    work();
    return true;
  } catch (const Skipped& skipped) {
    counter.skipped(skipped.reason);
  } catch (const std::exception& error) {
    interrupt::keep(error) ? counter.skipped(Skip::kInterrupted) : counter.failed(op, error.what());
  } catch (const abi::__forced_unwind&) {
    throw;  // the thread is being ended
  } catch (...) {
    counter.failed(op, "unknown exception");
  }
  return false;
}

}  // namespace freebench
