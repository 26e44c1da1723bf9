#include "compare/kernels/lanes.h"

namespace freebench::compare {

const Kernels FREEBENCH_KERNEL_TABLE{.pair = FREEBENCH_VARIANT::pair,
                                     .moments = FREEBENCH_VARIANT::moments,
                                     .extremes = FREEBENCH_VARIANT::extremes,
                                     .distribution = FREEBENCH_VARIANT::distribution,
                                     .add_noise = FREEBENCH_VARIANT::add_noise,
                                     .round = FREEBENCH_VARIANT::round,
                                     .checksum = FREEBENCH_VARIANT::checksum};

}  // namespace freebench::compare
