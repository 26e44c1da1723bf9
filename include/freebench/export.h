#pragma once

/// Marks what the shared library offers to programs.
#define FREEBENCH_API __attribute__((visibility("default")))
