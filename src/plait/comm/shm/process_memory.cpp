#include "plait/comm/shm/process_memory.h"

#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <string_view>

namespace plait::comm {
namespace {

/// 0 if it cannot be known.
uint64_t own_pid_namespace() {
  struct stat status{};
  return stat("/proc/self/ns/pid", &status) == 0 ? status.st_ino : 0;
}

}  // namespace

void ProcessMemory::publish() {
  process_ = getpid();
  pid_namespace_ = own_pid_namespace();
  own_address_ = reinterpret_cast<const std::byte*>(this);
}

bool ProcessMemory::is_own_readable() { return prctl(PR_GET_DUMPABLE) == 1; }

bool ProcessMemory::is_readable() const {
  const char* wanted = std::getenv("PLAIT_COMM_KERNEL_COPY");
  if (wanted != nullptr && std::string_view(wanted) == "0") return false;
  std::array<std::byte, 1> trial{};
  return pid_namespace_ != 0 && pid_namespace_ == own_pid_namespace() && read(trial, own_address_) == 0;
}

int ProcessMemory::read(std::span<std::byte> out, const std::byte* source) const {
  const iovec local{out.data(), out.size()};
  const iovec remote{const_cast<std::byte*>(source), out.size()};
  const ssize_t copied = process_vm_readv(process_, &local, 1, &remote, 1, 0);
  return copied == std::ssize(out) ? 0 : copied < 0 ? errno : EFAULT;
}

}  // namespace plait::comm
