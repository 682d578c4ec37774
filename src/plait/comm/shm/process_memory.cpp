#include "plait/comm/shm/process_memory.h"

#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cstdlib>
#include <string_view>

namespace plait::comm {
namespace {

/// 0 if it cannot be known, or if the user wants no kernel copies.
uint64_t own_pid_namespace() {
  const char* wanted = std::getenv("PLAIT_COMM_KERNEL_COPY");
  if (wanted != nullptr && std::string_view(wanted) == "0") return 0;
  struct stat status{};
  return stat("/proc/self/ns/pid", &status) == 0 ? status.st_ino : 0;
}

}  // namespace

void ProcessMemory::publish() {
  process_ = getpid();
  pid_namespace_ = own_pid_namespace();
}

bool ProcessMemory::read(const ProcessMemory& from, std::span<std::byte> out, const std::byte* source) const {
  if (pid_namespace_ == 0 || pid_namespace_ != from.pid_namespace_) return false;
  // One call moves at most 2 GiB.
  while (!out.empty()) {
    const iovec local{out.data(), out.size()};
    const iovec remote{const_cast<std::byte*>(source), out.size()};
    const ssize_t copied = process_vm_readv(from.process_, &local, 1, &remote, 1, 0);
    if (copied <= 0) return false;
    out = out.subspan(copied);
    source += copied;
  }
  return true;
}

}  // namespace plait::comm
