// What a device can do.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/core/Stream.h>

namespace freebench::compare {

/// float64, or float32 on a device without it.
at::ScalarType widest_dtype(c10::Device device);

c10::Stream current_stream(c10::Device device);

/// What could still be allocated there, with what torch's allocator holds in its cache.
std::int64_t free_bytes(c10::Device device);

}  // namespace freebench::compare
