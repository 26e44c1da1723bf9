// What a device can do.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/core/Stream.h>

namespace freebench::compare {

/// float64, or float32 on a device without it.
at::ScalarType widest_dtype(c10::Device device);

c10::Stream current_stream(c10::Device device);

/// What this thread's measuring may take on a device at one time, where memory is short.
inline thread_local std::int64_t scratch_bytes = INT64_MAX;

/// The peak of the job on its device, where that is known. A larger job is measured in larger batches.
inline thread_local std::int64_t job_bytes = 0;

}  // namespace freebench::compare
