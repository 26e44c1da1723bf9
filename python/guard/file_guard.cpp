#include "file_guard.h"

#include <linux/audit.h>
#include <linux/filter.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include "seccomp.h"
#include "system_calls.h"

// NOLINTBEGIN(*-vararg): the kernel's interface
namespace freebench::guard {
namespace {

#ifdef __aarch64__
constexpr std::uint32_t kArchitecture = AUDIT_ARCH_AARCH64;
#else
constexpr std::uint32_t kArchitecture = AUDIT_ARCH_X86_64;
#endif

/// On the calling thread. Returns what its calls wait at.
Descriptor install_filter(const std::vector<int>& guarded, const std::vector<int>& refused) {
  constexpr std::uint32_t kRefuse = SECCOMP_RET_ERRNO | ENOSYS;
  std::vector<sock_filter> code{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, arch)),
                                BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, kArchitecture, 1, 0),
                                BPF_STMT(BPF_RET | BPF_K, kRefuse),
                                BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
  const auto add = [&](std::uint32_t number, std::uint32_t action) {
    code.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1));
    code.push_back(BPF_STMT(BPF_RET | BPF_K, action));
  };
  for (const int number : guarded) add(number, seccomp::kNotify);
  for (const int number : refused) add(number, kRefuse);
  code.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  const sock_fprog program{static_cast<std::uint16_t>(code.size()), code.data()};
  checked(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
  const auto install = [&](unsigned flags) {
    return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, seccomp::kNewListener | flags, &program);
  };
  const auto listener = install(seccomp::kWaitsKillably);
  return Descriptor(listener >= 0 ? listener : checked(install(0)));
}

/// A message of one byte with room for one descriptor.
struct Envelope {
  char byte = 0;
  iovec content{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{
      .msg_iov = &content, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
};

void send_descriptor(const Descriptor& socket, int descriptor) {
  Envelope envelope;
  cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  header->cmsg_len = CMSG_LEN(sizeof descriptor);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), &descriptor, sizeof descriptor);
  checked(sendmsg(socket.get(), &envelope.message, MSG_NOSIGNAL));
}

Descriptor receive_descriptor(const Descriptor& socket) {
  Envelope envelope;
  int descriptor = -1;
  if (recvmsg(socket.get(), &envelope.message, MSG_CMSG_CLOEXEC) > 0 && envelope.message.msg_controllen > 0)
    std::memcpy(&descriptor, CMSG_DATA(CMSG_FIRSTHDR(&envelope.message)), sizeof descriptor);
  return Descriptor(descriptor);
}

void answer_one(const Descriptor& listener, Overlay& overlay) {
  seccomp::Notification waiting{};
  if (ioctl(listener.get(), seccomp::kReceive, &waiting) != 0) return;  // the caller was interrupted
  Request request{.thread = static_cast<pid_t>(waiting.thread), .number = waiting.data.nr};
  std::ranges::copy(waiting.data.args, request.arguments.begin());
  Answer given = answer(request, overlay);
  if (given.file) {
    const seccomp::NewDescriptor added{.id = waiting.id,
                                       .source = static_cast<std::uint32_t>(given.file.get()),
                                       .open_flags = given.closes_on_exec ? O_CLOEXEC : 0U};
    const int number = ioctl(listener.get(), seccomp::kAddDescriptor, &added);
    given.value = number >= 0 ? number : -errno;
  }
  const std::int64_t value = given.value.value_or(0);
  const seccomp::Response response{.id = waiting.id,
                                   .value = std::max<std::int64_t>(value, 0),
                                   .error = static_cast<std::int32_t>(std::min<std::int64_t>(value, 0)),
                                   .flags = given.value ? 0 : seccomp::kContinue};
  ioctl(listener.get(), seccomp::kSend, &response);
}

}  // namespace

bool FileGuard::is_available() {
  bool works = false;
  std::thread([&] {  // a filter ends with its thread
    try {
      const Descriptor listener = install_filter({}, {});
      const seccomp::NewDescriptor for_nobody{.source = static_cast<std::uint32_t>(listener.get())};
      works = ioctl(listener.get(), seccomp::kAddDescriptor, &for_nobody) < 0 && errno == ENOENT;
    } catch (const std::system_error&) {
      works = false;
    }
  })
      .join();
  return works;
}

FileGuard::FileGuard(const std::vector<std::filesystem::path>& open_paths) : overlay_(open_paths) {
  std::array<int, 2> ends{};
  checked(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()));
  parents_end_ = Descriptor(ends[0]);
  childs_end_ = Descriptor(ends[1]);
  thread_ = std::thread(&FileGuard::serve, this);
}

void FileGuard::enter() const {
  send_descriptor(childs_end_, install_filter(guarded_calls(), refused_calls()).get());
}

void FileGuard::serve() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  const Descriptor listener = receive_descriptor(parents_end_);
  std::array<pollfd, 2> sources{{{listener.get(), POLLIN}, {parents_end_.get(), POLLIN}}};
  while (listener) {
    if (poll(sources.data(), sources.size(), -1) < 0) continue;
    if (sources[1].revents != 0 || (sources[0].revents & POLLHUP) != 0) return;
    answer_one(listener, overlay_);
  }
}

void FileGuard::finish(bool keeps_new_files) {
  shutdown(childs_end_.get(), SHUT_RDWR);
  if (thread_.joinable()) thread_.join();
  if (!keeps_new_files) overlay_.remove_new_files();
}

}  // namespace freebench::guard
// NOLINTEND(*-vararg)
