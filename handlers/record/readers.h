// Turns the gradients of a call into an entry of the record.
#pragma once

#include "handlers/record/describer.h"
#include "handlers/record/gradients.h"

namespace freebench::record {

struct EntrySink {
  Describer& describer;
  std::function<void(Entry)> add;
};

/// `entry` has all but the gradients: its value holds its other fields, if any. The sink must outlast the
/// tapping. "input" are the gradients of the call's results, and "output" those of its sources.
std::shared_ptr<Reader> backward_reader(const EntrySink& sink, Entry entry, std::size_t sources,
                                        std::size_t results);

/// The sources are parameters with these names.
std::shared_ptr<Reader> parameters_reader(const EntrySink& sink, Entry entry, std::vector<std::string> names);

/// The results are the tensors within `value`.
std::shared_ptr<Reader> saved_reader(const EntrySink& sink, Entry entry, const c10::IValue& value);

}  // namespace freebench::record
