// Note [freebench never takes the training down]
// Everything that freebench does within the program's calls runs inside attempt(). Only the real operator
// runs outside it, so only the program's own exceptions reach the program.
#pragma once

#include <cxxabi.h>

#include <exception>
#include <string>

#include "common/skip.h"

namespace freebench {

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
    counter.failed(op, error.what());
  } catch (const abi::__forced_unwind&) {
    throw;  // the thread is being ended
  } catch (...) {
    counter.failed(op, "unknown exception");
  }
  return false;
}

}  // namespace freebench
