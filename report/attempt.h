// Note [freebench never takes the training down]
// Everything that freebench does within the program's calls runs inside attempt(). Only the real operator
// runs outside it, so only the program's own exceptions reach the program.
#pragma once

#include <cxxabi.h>

#include <exception>
#include <string>

#include "report/ledger.h"

namespace freebench {

/// Runs `work`. If it throws, enters the call of `op` as skipped or failed and returns false.
template <class Counts, class Work>
bool attempt(Counts& ledger, const std::string& op, const Work& work) {
  try {
    work();
    return true;
  } catch (const Skipped& skipped) {
    ledger.skipped(skipped.reason);
  } catch (const std::exception& error) {
    ledger.failed(op, error.what());
  } catch (const abi::__forced_unwind&) {
    throw;  // the thread is being ended
  } catch (...) {
    ledger.failed(op, "unknown exception");
  }
  return false;
}

}  // namespace freebench
