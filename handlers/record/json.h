// JSON in which the statistics of tensors may still be on their device.
#pragma once

#include <nlohmann/json.hpp>

#include "compare/statistics.h"

namespace freebench::record {

/// Takes the place of the library's binary values, which a record has no use for.
struct Placeholder : std::vector<std::uint8_t> {
  using vector::vector;
  compare::Lazy<compare::Summary> summary;
};
using Json =
    nlohmann::basic_json<nlohmann::ordered_map, std::vector, std::string, bool, std::int64_t, std::uint64_t,
                         double, std::allocator, nlohmann::adl_serializer, Placeholder>;

/// An empty object with room for its members: one that grows copies them.
Json object(std::size_t members = 16);
/// A NaN or an infinity is spelt as Python's json module and msprobe spell it.
Json number(double value);
/// Adds Max, Min, Mean, Norm and the counts, or a placeholder for them.
void add_statistics(Json& tensor, const compare::Lazy<compare::Summary>& summary);
/// Whether a tensor within it holds a NaN or an infinity.
bool has_non_finite_tensor(const Json& value);
/// Once the readout has been read.
std::string to_text(Json value);

}  // namespace freebench::record
