// Turns the gradients of a call into an entry of the record.
#pragma once

#include "record/describer.h"
#include "record/gradients.h"

namespace freebench::record {

struct Desk {
  Describer& describer;
  std::function<void(Entry)> add;
};

/// `entry` has all but the gradients: its value holds its other fields, if any. The desk must outlast the
/// tapping. "input" are the gradients of the call's results, and "output" those of its sources.
std::shared_ptr<Reader> backward_reader(const Desk& desk, Entry entry, std::size_t sources,
                                        std::size_t results);

/// The sources are parameters with these names.
std::shared_ptr<Reader> parameters_reader(const Desk& desk, Entry entry, std::vector<std::string> names);

/// The results are the tensors within `value`.
std::shared_ptr<Reader> saved_reader(const Desk& desk, Entry entry, const c10::IValue& value);

}  // namespace freebench::record
