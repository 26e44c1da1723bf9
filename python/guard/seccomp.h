// The kernel's interface for calls that wait for another process: see seccomp_unotify(2). A wheel may be
// built with headers that are older than the kernel that it runs on, so it is spelt out here.
#pragma once

#include <linux/ioctl.h>
#include <linux/seccomp.h>

#include <cstdint>

namespace freebench::guard::seccomp {

struct Notification {
  std::uint64_t id;
  std::uint32_t thread;
  std::uint32_t flags;
  seccomp_data data;
};

struct Response {
  std::uint64_t id;
  std::int64_t value;
  std::int32_t error;
  std::uint32_t flags;
};

struct NewDescriptor {
  std::uint64_t id;
  std::uint32_t flags;
  std::uint32_t source;
  std::uint32_t number;
  std::uint32_t open_flags;
};

inline constexpr std::uint32_t kNotify = 0x7fc00000;
inline constexpr std::uint32_t kContinue = 1;
inline constexpr unsigned kNewListener = 1U << 3U;
/// Since Linux 5.19: a signal does not interrupt a call that is being answered.
inline constexpr unsigned kWaitsKillably = 1U << 5U;

inline constexpr auto kReceive = _IOWR('!', 0, Notification);
inline constexpr auto kSend = _IOWR('!', 1, Response);
inline constexpr auto kAddDescriptor = _IOW('!', 3, NewDescriptor);

}  // namespace freebench::guard::seccomp
